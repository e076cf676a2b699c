"""From the cause in a capture to a test: a short replay, or a run of the job's own command."""
