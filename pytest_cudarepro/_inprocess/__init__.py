"""Watching a process from inside, be it a test's rank or a process of a captured job.

`start.py` is the way in. `watcher.py` intercepts torch, and tells the `listeners/` what happens.
`captured/` has what only a captured job needs. All of it needs only the standard library and the
job's own torch.
"""
