"""Which GPUs exist, which a test may have, and who holds them now."""
