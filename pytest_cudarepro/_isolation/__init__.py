"""Running a test in other processes: the parent side, the child side and their messages."""
