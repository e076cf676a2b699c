"""Judging, from outside, what the plugin's own sanitizers have written in their ledgers.

`judge.py` reads the ledgers while their processes run. `results.py`, `replicas.py` and
`not_finite.py` decide, and `failures.py` makes a failure of their findings. None needs torch.
"""
