"""Writing Python source: repro files, values as code, and the templates of all generated files."""
