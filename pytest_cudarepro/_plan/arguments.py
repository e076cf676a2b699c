"""Checking the single arguments of markers.

Each check takes the argument's name and whatever the user has given, and returns a value of a known
type. A refusal reads `name=value): expected ...`, and `markers.read` puts the marker before it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NoReturn

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import is_shareable
from pytest_cudarepro._util.text import one_line

Env = tuple[tuple[str, str | None], ...]
"""Variables to set, sorted by name; `None` unsets one."""

_SIZE = re.compile(r"(?P<number>\d{1,20}(?:\.\d+)?) ?(?P<prefix>[KMGT])(?P<binary>i?)B")
_POWER_OF_PREFIX = {"K": 1, "M": 2, "G": 3, "T": 4}


def reject(argument: str, value: object, expected: str) -> NoReturn:
    given = quote(value, of_variables="env" in argument)
    raise BadInput(f"{argument}={given}): expected {expected}")


def quote(value: object, *, of_variables: bool = False) -> str:
    """A value's `repr` without secrets. Any dict may hold variables, whose values can be secret."""
    if isinstance(value, Mapping):
        entries = []
        for name, setting in value.items():
            if is_shareable(str(name), str(setting)):
                entries.append(f"{name!r}: {setting!r}")
            else:
                entries.append(f"{name!r}: {quote(setting, of_variables=True)}")
        return "{" + ", ".join(entries) + "}"
    if of_variables and value is not None:
        return "..."
    return one_line(repr(value), 400)


def count(argument: str, value: object, most: int = MAX_RANKS) -> int:
    if type(value) is not int or not 1 <= value <= most:
        reject(argument, value, f"a whole number from 1 to {most:,}")
    return value


def flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool | None):
        reject(argument, value, "True or False")
    return bool(value)


def words(argument: str, value: object, expected: str) -> str:
    if not isinstance(value, str) or not value.strip():
        reject(argument, value, expected)
    return value


def choice(argument: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        reject(argument, value, f"one of {', '.join(choices)}")
    return value


def several(argument: str, value: object) -> Sequence[object]:
    """The values of an argument that takes either one value, or a tuple or list of them."""
    if not isinstance(value, tuple | list):
        return [value]
    if not value:
        reject(argument, value, "at least one value")
    return value


def seconds(argument: str, value: object) -> float | None:
    if value is None:
        return None
    # The upper bound keeps out infinity, and whole numbers that no float can hold.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
        reject(argument, value, "a positive number of seconds")
    return float(value)


def size(argument: str, value: object) -> int:
    """The bytes of a size such as `40GiB` or `1.5 GB`."""
    parts = None
    if isinstance(value, str):
        parts = _SIZE.fullmatch(value)
    if not parts:
        reject(argument, value, 'a size such as "40GiB"')
    base = 1000
    if parts["binary"]:
        base = 1024
    return int(float(parts["number"]) * base ** _POWER_OF_PREFIX[parts["prefix"]])


def regex(argument: str, value: object) -> str:
    pattern = words(argument, value, "a regular expression, as a string")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        reject(argument, value, f"a regular expression ({error})")
    return pattern


def specifier(argument: str, value: object, example: str) -> str:
    expected = f'a version specifier such as "{example}"'
    text = words(argument, value, expected)
    try:
        bounds = SpecifierSet(text)
    except InvalidSpecifier:
        reject(argument, value, expected)
    if not bounds:
        reject(argument, value, expected)
    return text


def releases(argument: str, value: object, expected: str) -> tuple[tuple[str, str], ...]:
    """The sorted items of a dict from names to versions."""
    expected += ' such as {"torch": "2.13"}'
    if not isinstance(value, Mapping):
        reject(argument, value, expected)
    for name, version in value.items():
        is_a_name = isinstance(name, str) and name != ""
        is_a_version = isinstance(version, str) and re.match(r"\d", version) is not None
        if not (is_a_name and is_a_version):
            reject(argument, value, expected)
    return tuple(sorted(value.items()))


def env(argument: str, value: object, reserved: Sequence[str] = ()) -> Env:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(_can_be_set(*item) for item in value.items()):
        reject(argument, value, "a dict from variable names to strings (None unsets one)")
    clashes = [name for name in reserved if name in value]
    if clashes:
        reject(argument, value, f"no {', '.join(clashes)}, which the plugin sets for each rank")
    return tuple(sorted(value.items()))


def _can_be_set(name: object, setting: object) -> bool:
    if not isinstance(name, str) or not re.fullmatch(r"[^=\0]+", name):
        return False
    if setting is None:
        return True
    return isinstance(setting, str) and "\0" not in setting


def are_ranks(values: Collection[object], world_size: int) -> bool:
    return all(type(rank) is int and 0 <= rank < world_size for rank in values)
