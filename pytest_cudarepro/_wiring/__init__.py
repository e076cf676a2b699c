"""The hooks of `plugin.py` that only some runs need, imported when a run first does."""
