"""Running a job under `cudarepro capture`, and watching it from outside."""
