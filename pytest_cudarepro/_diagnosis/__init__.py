"""From the states of ranks to one failure, and from that to a verdict. Nothing here runs a process.

`diagnose.py` is the way in. The rules that choose the rank to blame are in `blame.py`.
"""
