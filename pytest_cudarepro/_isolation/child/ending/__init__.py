"""How a rank ends: as Python would, for all that the user's code has made."""
