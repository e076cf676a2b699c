"""Tests, errors, reports and warnings as plain values, so that reading them runs no user code."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import pytest

from pytest_cudarepro._facts.raised import Chain
from pytest_cudarepro._inprocess import raised
from pytest_cudarepro._isolation.protocol.messages import TestKey, Warned
from pytest_cudarepro._util.text import cut

_MAX_TEXT = 100_000
_MAX_ITEMS = 5_000
_ATOMS = frozenset({type(None), bool, int, float})
_KNOWN_TO_PARENT = ("nodeid", "location", "keywords")
_ABOVE_TESTS = (pytest.Session, pytest.Directory, pytest.File)


def key_of(item: pytest.Item) -> TestKey:
    """Unlike the node id, this does not depend on the command line or on xdist's groups."""
    names, node = [item.name], item.parent
    while node and not isinstance(node, _ABOVE_TESTS):
        names.insert(0, node.name)
        node = node.parent
    return str(item.path), "::".join(names)


def describe(errors: Iterable[BaseException | None], test_file: Path) -> tuple[Chain, ...]:
    return raised.describe(errors, test_file, assertions=(AssertionError, pytest.fail.Exception))


def of_report(config: pytest.Config, report: pytest.TestReport) -> dict[str, Any]:
    return of_serialized(config.hook.pytest_report_to_serializable(config=config, report=report))


def of_serialized(data: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value if type(value) in _ATOMS else _plain(value)
        for name, value in data.items()
        if name not in _KNOWN_TO_PARENT
    }


def to_report(item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
    known = item.nodeid, item.location, dict.fromkeys(item.keywords, 1)
    longrepr = data["longrepr"] and copy.deepcopy(data["longrepr"])  # pytest changes it in place
    # A skip's is a tuple, which JSON has turned into a list.
    data = data | {"longrepr": tuple(longrepr) if isinstance(longrepr, list) else longrepr}
    report: pytest.TestReport = item.config.hook.pytest_report_from_serializable(
        config=item.config, data=data | dict(zip(_KNOWN_TO_PARENT, known, strict=True))
    )
    return report


def of_warning(warning: WarningMessage) -> Warned:
    categories = tuple((each.__module__, each.__name__) for each in warning.category.__mro__)
    return Warned(
        categories, cut(str(warning.message), _MAX_TEXT), warning.filename, warning.lineno
    )


def to_warning(warned: Warned) -> WarningMessage:
    """The warning under the nearest of its classes that this process has already imported."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in warned.categories)
    known = (each for each in classes if isinstance(each, type) and issubclass(each, Warning))
    category = next(known, Warning)
    own_name = warned.categories[0][1] if warned.categories else category.__name__
    message = warned.message if category.__name__ == own_name else f"{own_name}: {warned.message}"
    try:
        instance: Warning | str = category(message)
    except Exception:
        instance = message
    return WarningMessage(instance, category, warned.filename, warned.lineno)


def _plain(value: object, depth: int = 0) -> Any:
    if type(value) is str:
        return cut(value, _MAX_TEXT)
    if type(value) in _ATOMS:
        return value
    if depth < 20 and isinstance(value, dict):
        return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if depth < 20 and isinstance(value, list | tuple):
        half = _MAX_ITEMS // 2
        kept = value if len(value) <= _MAX_ITEMS else [*value[:half], *value[-half:]]
        items = [_plain(item, depth + 1) for item in kept]
        return items if isinstance(value, list) else tuple(items)
    try:
        return cut(str.__str__(str(value)), _MAX_TEXT)
    except Exception:
        return f"<{type(value).__name__}>"
