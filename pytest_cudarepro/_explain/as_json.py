"""A failure as JSON, whether of a test, a capture or a log."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_cudarepro._facts.failure import Failure, LogLine
from pytest_cudarepro._util.text import one_line

_FIELDS = (
    *("kind", "rank", "process", "rank_note"),
    *("file", "line", "text", "signal", "where", "call"),
)


def as_json(failure: Failure | None) -> dict[str, Any]:
    """It has every field, and null for what is not known."""
    document: dict[str, Any] = dict.fromkeys(_FIELDS)
    if failure is None:
        return document
    text = one_line(failure.message, 600)
    if not text and failure.signal:
        text = f"it died of {failure.signal}"
    document.update(
        kind=failure.kind.value,
        rank=failure.rank,
        process=failure.process,
        rank_note=failure.rank_note,
        text=text or failure.what,
        signal=failure.signal,
        where=failure.location,
        call=failure.called,
    )
    if failure.printed:
        document.update(place_as_json(failure.printed), text=failure.printed.text)
    return document


def place_as_json(line: LogLine) -> dict[str, Any]:
    return {"file": one_line(line.file, 4096), "line": line.number}


def echoes_as_json(echoes: Sequence[LogLine]) -> list[dict[str, Any]]:
    return [
        {
            "kind": first.kind.value if first.kind else None,
            "ranks": ranks,
            **place_as_json(first),
            "text": first.text,
            "count": count,
        }
        for first, ranks, count in fold_echoes(echoes)
    ]


def fold_echoes(echoes: Sequence[LogLine]) -> Iterator[tuple[LogLine, list[int], int]]:
    """Of the lines that differ only in their numbers: the first, their ranks and their count."""
    alike: dict[object, list[LogLine]] = {}
    for echo in echoes:
        alike.setdefault((echo.kind, re.sub(r"\d+", "", echo.text)), []).append(echo)
    for lines in alike.values():
        ranks = sorted({line.rank for line in lines if line.rank is not None})
        yield lines[0], ranks, sum(line.count for line in lines)
