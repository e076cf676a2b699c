"""`cudarepro bisect`: find the variables, or the release, at which a test flips."""
