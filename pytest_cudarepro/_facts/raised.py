"""An exception as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Raised:
    """An exception as plain data, which crosses processes where the exception might not."""

    type: str
    message: str
    location: str | None = None
    """The innermost line of the user's code that it passed through: `test_x.py:14`."""
    is_assertion: bool = False
    is_exit: bool = False
    origin: tuple[str, int] | None = None
    """The file and line that raised it."""
    lacks_a_name: bool = False
    """A variable, a module, or an attribute that the test asks for does not exist."""
    was_handled: bool = False
    """The next error arose while this one was being handled, and does not name it as its cause."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


Chain = tuple[Raised, ...]
"""An exception, after those that led to it."""
