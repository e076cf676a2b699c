"""The catalogue of repros: reading it, listing it, and its run records."""
