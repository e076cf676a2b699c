"""Source for tests on pretend GPUs, where sin() can be made to fault, and cos() never to end."""

FAULTY = {"PRETEND_FAULT": "sin", "PRETEND_ENDLESS": "cos"}
KERNELS = """
from datetime import timedelta
from hypothesis import given, strategies as st

def ones():
    return torch.ones(4).cuda()
"""


def line_of(project, marker):
    """`test_it.py:N` for the line that holds this text."""
    [number] = [n for n, line in enumerate(project.lines("test_it.py"), 1) if marker in line]
    return f"test_it.py:{number}"
