"""Values as Python code.

Whatever text comes from a log, a capture or a test's parameters goes through `as_code`, so it
can only ever become a literal.
"""

from __future__ import annotations

import math
from collections.abc import Callable


class NotALiteral(Exception):
    """The value is not of one of Python's own plain types."""


def as_code(value: object, member_as_code: Callable[[object], str] | None = None) -> str:
    """An expression that gives an equal value, and needs no import.

    `member_as_code` writes what a container holds, for a caller that knows further types.
    """
    write = member_as_code or as_code
    # The types must be exact: a subclass, such as an enum or a named tuple, is another value.
    if type(value) is str:
        return _string(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or type(value) in (bool, int, float, bytes, range, slice):
        return repr(value)
    if type(value) is list:
        return "[" + ", ".join(map(write, value)) + "]"
    if type(value) is tuple:
        if len(value) == 1:
            return f"({write(value[0])},)"
        return "(" + ", ".join(map(write, value)) + ")"
    if type(value) is set:
        if not value:
            return "set()"
        return "{" + ", ".join(map(write, value)) + "}"
    if type(value) is dict:
        entries = [f"{write(key)}: {write(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    raise NotALiteral(type(value).__name__)


def _string(text: str) -> str:
    """A string in double quotes where it can be. A pattern is easier to read as a raw string."""
    if '"' in text:
        return repr(text)
    if "\\" in text and text.isprintable() and not text.endswith("\\"):
        return f'r"{text}"'
    return f'"{repr(text)[1:-1]}"'
