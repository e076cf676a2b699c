"""What the watcher tells of each collective and op. `base.py` says how to add a listener."""
