"""An exception as plain data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Raised:
    """One exception, which crosses processes and files where the exception itself might not.

    These fields are also a part of a capture's format, so a new one needs a default.
    """

    type: str
    message: str
    where: str | None = None
    """The innermost line of the user's code that it passed through: `test_x.py:14`."""
    origin: str | None = None
    """The line that raised it, in anyone's code."""
    is_assertion: bool = False
    is_exit: bool = False
    lacks_a_name: bool = False
    """A variable, a module, or an attribute that the test asks for does not exist."""
    is_of_a_status: bool = False
    """It is a failed check of a process's exit status."""
    was_handled: bool = False
    """The next error arose while this one was being handled, and does not name it as its cause."""
    in_distributed: bool = False
    """A line of torch.distributed has raised it."""
    op: int | None = None
    """The position, in its rank's journal, of the op that raised it."""
    call: int | None = None
    """The index of the collective that raised it."""

    def __str__(self) -> str:
        if not self.message:
            return self.type
        return f"{self.type}: {self.message}"


Chain = tuple[Raised, ...]
"""An exception, after those that led to it."""
