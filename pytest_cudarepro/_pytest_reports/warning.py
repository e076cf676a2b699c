"""Giving pytest a warning of a test that has not raised it in this process."""

from __future__ import annotations

from collections.abc import Iterable
from warnings import WarningMessage

import pytest


def warn(item: pytest.Item, texts: Iterable[str]) -> None:
    """Each is shown at the test's own line."""
    line_index = item.location[1] or 0
    for text in texts:
        warning = WarningMessage(
            message=pytest.PytestWarning(text),
            category=pytest.PytestWarning,
            filename=str(item.path),
            lineno=line_index + 1,
        )
        record_warning(item, warning)


def record_warning(item: pytest.Item, warning: WarningMessage) -> None:
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": warning,
            "when": "runtest",
            "nodeid": item.nodeid,
            "location": None,
        }
    )
