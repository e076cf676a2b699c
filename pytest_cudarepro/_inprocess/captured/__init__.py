"""What only a process of a captured job records: who it is, where it rests, and how it ends."""
