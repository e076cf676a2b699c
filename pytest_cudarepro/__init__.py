"""Turn CUDA and NCCL bug reports into short pytest regression tests.

PYTEST_DONT_REWRITE: a template imports this package before pytest starts.
"""
