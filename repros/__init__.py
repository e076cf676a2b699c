"""The catalogue: one file for each public bug."""
