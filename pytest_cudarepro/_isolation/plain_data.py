"""Reports and warnings as built-in values, so that reading them imports and runs nothing."""

from __future__ import annotations

import sys
from typing import Any
from warnings import WarningMessage

import pytest

from pytest_cudarepro._isolation.messages import Warned
from pytest_cudarepro._text import cut

_MAX_TEXT = 100_000
_MAX_ITEMS = 5_000
_KNOWN_TO_PARENT = ("nodeid", "location", "keywords")


def of_report(config: pytest.Config, report: pytest.TestReport) -> dict[str, Any]:
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    return {name: _plain(value) for name, value in data.items() if name not in _KNOWN_TO_PARENT}


def to_report(item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
    known = item.nodeid, item.location, dict.fromkeys(item.keywords, 1)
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
    category = next(each for each in classes if isinstance(each, type))
    own_name = warned.categories[0][1]
    message = warned.message if category.__name__ == own_name else f"{own_name}: {warned.message}"
    try:
        instance = category(message)
    except Exception:
        instance = message
    return WarningMessage(instance, category, warned.filename, warned.lineno)


def _plain(value: object, depth: int = 0) -> Any:
    if type(value) is str:
        return cut(value, _MAX_TEXT)
    if value is None or type(value) in (bool, int, float):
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
