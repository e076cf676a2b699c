"""Tests, errors, reports and warnings as plain values, so that reading them runs no user code."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any
from warnings import WarningMessage

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._facts.raised import Chain, Raised
from pytest_cudarepro._inprocess import raised
from pytest_cudarepro._isolation.protocol.messages import TestKey, Warned
from pytest_cudarepro._util.text import cut

_MAX_TEXT = 100_000
_MAX_ITEMS = 5_000
_MAX_DEPTH = 20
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
    chains = raised.describe(errors, test_file, assertions=(AssertionError, pytest.fail.Exception))
    return tuple(tuple(map(_with_own_message, chain)) for chain in chains)


def _with_own_message(error: Raised) -> Raised:
    return replace(error, message=torch_api.without_how_to_run(error.message))


def of_report(config: pytest.Config, report: pytest.TestReport) -> dict[str, Any]:
    return of_serialized(config.hook.pytest_report_to_serializable(config=config, report=report))


def of_serialized(data: dict[str, Any]) -> dict[str, Any]:
    plain = {name: value for name, value in data.items() if name not in _KNOWN_TO_PARENT}
    for name, value in plain.items():
        if type(value) not in _ATOMS:  # most are, and this runs for each phase of each test
            plain[name] = _plain(value)
    return plain


def to_report(item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
    longrepr = data["longrepr"]
    if isinstance(longrepr, list):  # a skip's is a tuple, which JSON has turned into a list
        longrepr = tuple(longrepr)
    elif longrepr:
        longrepr = copy.deepcopy(longrepr)  # pytest changes it in place
    whole = data | {
        "longrepr": longrepr,
        "nodeid": item.nodeid,
        "location": item.location,
        "keywords": dict.fromkeys(item.keywords, 1),
    }
    hook = item.config.hook.pytest_report_from_serializable
    report: pytest.TestReport = hook(config=item.config, data=whole)
    return report


def of_warning(warning: WarningMessage) -> Warned:
    categories = tuple((base.__module__, base.__name__) for base in warning.category.__mro__)
    message = cut(str(warning.message), _MAX_TEXT)
    return Warned(categories, message, warning.filename, warning.lineno)


def to_warning(warned: Warned) -> WarningMessage:
    """The warning under the nearest of its classes that this process has already imported."""
    category: type[Warning] = Warning
    for module, name in warned.categories:
        known = getattr(sys.modules.get(module), name, None)
        if isinstance(known, type) and issubclass(known, Warning):
            category = known
            break
    message = warned.message
    if warned.categories and warned.categories[0][1] != category.__name__:
        message = f"{warned.categories[0][1]}: {message}"
    try:
        instance: Warning | str = category(message)
    except Exception:
        instance = message
    return WarningMessage(instance, category, warned.filename, warned.lineno)


def _plain(value: object, depth: int = 0) -> Any:
    """The value in built-in types only, and of a bounded size."""
    if type(value) in _ATOMS:
        return value
    if type(value) is str:
        return cut(value, _MAX_TEXT)
    if depth < _MAX_DEPTH and isinstance(value, dict):
        return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    if depth < _MAX_DEPTH and isinstance(value, list | tuple):
        kept = value
        if len(value) > _MAX_ITEMS:
            kept = [*value[: _MAX_ITEMS // 2], *value[-_MAX_ITEMS // 2 :]]
        items = [_plain(item, depth + 1) for item in kept]
        return items if isinstance(value, list) else tuple(items)
    try:
        return cut(str.__str__(str(value)), _MAX_TEXT)
    except Exception:
        return f"<{type(value).__name__}>"
