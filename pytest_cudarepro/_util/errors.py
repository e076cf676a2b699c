"""The error for whatever a user can put right."""


class BadInput(Exception):
    """A mistake in what the user has given. Its message is whole, so it needs no traceback."""
