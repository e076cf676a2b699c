"""The comparison of what ranks compute with what one process does."""
