"""Reading the JSON files that users store, such as inventories and run records.

Each error's message goes on from the name of the file, which the caller puts before it.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from pytest_cudarepro._util.errors import BadInput

_T = TypeVar("_T")


class NewerFormat(BadInput):
    """A later release has written the file, so it is unreadable although it is not damaged."""


class _Versioned(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)] = 1


def read_versioned(path: Path, newest_format: int, max_mib: int) -> dict[str, Any]:
    """Read a JSON object whose `format` (1 if absent) this release understands."""
    limit = max_mib * 2**20
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if len(content) > limit:
        raise BadInput(f"is too large: the limit is {max_mib} MiB")
    try:
        # Unlike msgspec's parser, Python's takes a byte-order mark and UTF-16, and names the line.
        document: dict[str, Any] = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"is not valid JSON: {error}") from None
    version = convert(document, _Versioned).format
    if version > newest_format:
        raise NewerFormat(
            f"has format {version}, newer than this release reads ({newest_format});"
            " upgrade pytest-cudarepro"
        )
    return document


def convert(document: object, schema: type[_T]) -> _T:
    """Turn parsed JSON into a dataclass or a struct. Fields that it does not have are ignored."""
    try:
        return msgspec.convert(document, schema)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise BadInput(f"has the wrong content: {error}") from None
