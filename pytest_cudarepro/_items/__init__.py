"""What one of pytest's items asks of the plugin, and whether and where it may run."""
