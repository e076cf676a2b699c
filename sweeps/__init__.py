"""Sweeps of torch's collectives and DTensor, which are green but for bugs that are new."""
