"""Checks that run inside the process of a test: late CUDA errors and leaks."""
