"""How much of a tensor an op or a kernel is known to touch."""

MAYBE = 0
"""Perhaps none of it."""
SOME = 1
"""At least one element, which the data choose."""
FIRST = 2
"""Its first element, and perhaps others."""
ALL = 3
