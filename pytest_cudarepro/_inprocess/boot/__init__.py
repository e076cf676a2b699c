"""The folder that `cudarepro capture` puts first on the job's PYTHONPATH."""
