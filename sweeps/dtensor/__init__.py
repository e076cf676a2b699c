"""DTensor's ops, by placement, against the same ops in one process."""
