"""Hypothesis across the process boundary."""
