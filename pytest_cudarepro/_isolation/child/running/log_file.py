"""A rank's log records in a file beside its output. pytest keeps them only in memory."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._util.text import printable
from pytest_cudarepro._util.unpatched import os


def keep_records(config: pytest.Config, rank: Rank) -> None:
    """Write each record that pytest captures at once, so that a crash loses none."""
    handler = pytest_api.capturing_log_handler(config)
    if handler is None:
        return
    format_record = handler.format

    def format_and_keep(record: logging.LogRecord) -> str:
        text = format_record(record)
        with suppress(OSError):  # a full disk must not change the outcome of a test
            _append(rank.test.folder / f"rank{rank.identity.rank}.log", text)
        return text

    vars(handler)["format"] = format_and_keep


def _append(path: Path, text: str) -> None:
    """The file is opened anew each time, as each test of a series has its own."""
    with suppress(FileExistsError):
        os.mkdir(path.parent)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    try:
        os.write(descriptor, f"{printable(text)}\n".encode())
    finally:
        os.close(descriptor)
