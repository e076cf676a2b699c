"""The folder that goes first on the PYTHONPATH of the processes that are to be watched."""
