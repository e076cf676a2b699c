"""Making an event of one line, from its own words alone."""

from __future__ import annotations

import re
from dataclasses import replace

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import Reading
from pytest_cudarepro._logs import lines
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._logs.labels import RankLabel
from pytest_cudarepro._logs.lines import LogMessage
from pytest_cudarepro._logs.reports.report import Report
from pytest_cudarepro._util.text import one_line

_CALLS = re.compile(r"Rank (\d+) is running (?:inconsistent )?collective: .{0,80}?OpType=(\w+)")
_OPERATION = re.compile(r"OpType=_?([A-Z_]+)")
_LONGEST_TEXT = 600
_CHARACTERS_BEFORE_LATE_WORDS = 60


def event_of_a_report(report: Report, writer: RankLabel | None, file: str, number: int) -> Event:
    return Event(
        kind=None,
        label=report.label or writer,
        file=file,
        line=number,
        text=one_line(report.heading, _LONGEST_TEXT),
        source=Source.INDIRECT,
        report=report,
    )


def event_of(message: LogMessage, reading: Reading, file: str, number: int) -> Event:
    text = _text_of(message, reading)
    is_of_python = reading.kind is not None and reading.kind.is_of_python
    absent = re.findall(r"\d{1,6}", reading.parts.get("absent", ""))
    calls = []
    for rank, operation in _CALLS.findall(message.body)[:2]:
        calls.append(f"rank {rank} called {_function_of(operation)}")
    return Event(
        kind=reading.kind,
        label=message.label,
        file=file,
        line=number,
        text=text,
        signal=reading.signal,
        source=reading.source,
        absent=tuple(map(int, absent)),
        detail="; ".join(calls),
        is_quoted=lines.only_in_a_string(message, reading),
        is_vague=reading.is_vague,
        is_plain=is_of_python and "between collectives" not in text,
    )


def _text_of(message: LogMessage, reading: Reading) -> str:
    """The message on one short line, which still has the words that have told its kind."""
    text = message.body
    start = text.lower().find(reading.words)
    if start > _LONGEST_TEXT // 2 and reading.source is Source.OWN:
        text = "..." + text[start - _CHARACTERS_BEFORE_LATE_WORDS :]
    return one_line(text, _LONGEST_TEXT)


def add_operation(event: Event, message: LogMessage) -> None:
    """torch's watchdog names the collective in its message."""
    operation = _OPERATION.search(message.body)
    if operation is None or operation[1] == "COALESCED":
        return
    event.place = replace(event.place or Place(), call=_function_of(operation[1]))


def _function_of(operation: str) -> str:
    """The function of `torch.distributed` for an `OpType`: `all_gather` for `ALLGATHER_BASE`."""
    name = operation.lower().strip("_").removesuffix("_base").removesuffix("_coalesced")
    return re.sub("^all(?!_)", "all_", name).replace("all_toall", "all_to_all")
