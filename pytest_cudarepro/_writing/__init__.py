"""Writing Python source: repro files, and values as code."""
