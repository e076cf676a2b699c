"""Fetching a package's releases as the user would, and laying one over this environment."""
