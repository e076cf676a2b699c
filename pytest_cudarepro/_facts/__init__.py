"""The types that all other folders share: kinds, calls, stacks, a rank's state and a failure."""
