"""From errors, signals and logs to one cause."""
