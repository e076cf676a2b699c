"""Reading the names of sanitizers, as a marker or a command line gives them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytest_cudarepro._facts.sanitizers import OWN_TOOLS
from pytest_cudarepro._plan.names import SANITIZER_TOOLS
from pytest_cudarepro._util.errors import BadInput

KNOWN = ", ".join([*OWN_TOOLS, *SANITIZER_TOOLS])


class Tools(NamedTuple):
    own: tuple[str, ...] = ()
    of_compute_sanitizer: str | None = None


def read(given: Iterable[object]) -> Tools:
    """Each value has one name, or several with commas. `BadInput` says what was expected."""
    names = set()
    for value in given:
        if not isinstance(value, str):
            raise BadInput(f"one or more of {KNOWN}")
        names |= {name.strip().lower() for name in value.split(",")} - {""}
    if not names or not names <= {*OWN_TOOLS, *SANITIZER_TOOLS}:
        raise BadInput(f"one or more of {KNOWN}")
    foreign = [name for name in SANITIZER_TOOLS if name in names]
    if len(foreign) > 1:
        raise BadInput(f"only one of {' and '.join(foreign)}, as compute-sanitizer runs one tool")
    own = tuple(name for name in OWN_TOOLS if name in names)
    return Tools(own, next(iter(foreign), None))
