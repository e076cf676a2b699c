"""What runs inside a captured job. It needs only the standard library and the job's own torch."""
