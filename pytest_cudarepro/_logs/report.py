"""A triage as JSON, and as text made from that."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_cudarepro._logs.advice import next_step
from pytest_cudarepro._logs.cause import Triage
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.events import Event
from pytest_cudarepro._util.privacy import shown
from pytest_cudarepro._util.text import counted, name_ranks, one_line

_MAX_ECHOES = 12


def to_json(found: Triage | None, errors: LogErrors) -> dict[str, Any]:
    return {
        "kind": found and found.kind.value,
        "rank": found and found.rank,
        "rank_note": found and found.rank_note,
        "file": found and one_line(found.cause.file, 4096),
        "line": found and found.cause.line,
        "text": found and found.cause.text,
        "signal": (found and found.cause.signal) or None,
        "where": found and found.place.where and one_line(found.place.where),
        "call": found and found.place.call and one_line(found.place.call),
        "earlier_failures": errors.earlier_failures,
        "echoes": _folded(found.echoes if found else errors.events),
        "versions": errors.facts.versions,
        "gpu": errors.facts.gpu,
        "variables": {name: shown(name, value) for name, value in errors.facts.variables.items()},
        "next": found and next_step(found),
    }


def as_text(report: dict[str, Any], *, name_files: bool) -> Iterator[str]:
    def place(entry: dict[str, Any]) -> str:
        return f"{entry['file']}:{entry['line']}" if name_files else f"line {entry['line']}"

    if report["kind"] is None:
        other = next(iter(report["echoes"]), None)
        aside = f"; {place(other)} has only: {one_line(other['text'], 120)}" if other else ""
        yield f"no CUDA, NCCL or distributed error found{aside}"
        return
    rank = "rank unknown" if report["rank"] is None else f"rank {report['rank']}"
    signal = f" ({report['signal']})" if report["signal"] else ""
    yield f"{rank}: {report['kind']}{signal} at {place(report)}"
    yield f"  {one_line(report['text'], 400)}"
    if report["where"]:
        yield f"  in {report['where']}" + (
            f", which called {report['call']}" if report["call"] else ""
        )
    if earlier := report["earlier_failures"]:
        yield f"  (this is the last run that failed, after {counted(earlier, 'other')})"
    if report["rank_note"]:
        yield f"  ({report['rank_note']})"
    for echo in report["echoes"][:_MAX_ECHOES]:
        ranks = f", {one_line(name_ranks(echo['ranks']), 60)}" if echo["ranks"] else ""
        times = f", {echo['count']} times" if echo["count"] > 1 else ""
        yield f"  echo ({place(echo)}{ranks}{times}): {one_line(echo['text'], 120)}"
    if (more := len(report["echoes"]) - _MAX_ECHOES) > 0:
        yield f"  and {more} more"
    seen = [f"{name} {version}" for name, version in report["versions"].items()]
    if seen := list(filter(None, [report["gpu"], *seen])):
        yield f"seen: {', '.join(seen)}"
    yield f"next: {report['next']}"
    yield from look_alike_lines(report)


def look_alike_lines(report: dict[str, Any]) -> Iterator[str]:
    for alike in report["look_alikes"]:
        yield one_line(f"looks like {alike['name']} ({alike['file']}): {alike['symptom']}", 600)


def _folded(events: Sequence[Event]) -> list[dict[str, Any]]:
    alike: dict[object, list[Event]] = {}
    for event in events:
        alike.setdefault((event.kind, re.sub(r"\d+", "", event.text)), []).append(event)
    return [
        {
            "kind": group[0].kind and group[0].kind.value,
            "ranks": sorted({each.rank for each in group if each.rank is not None}),
            "file": one_line(group[0].file, 4096),
            "line": group[0].line,
            "text": group[0].text,
            "count": sum(each.count for each in group),
        }
        for group in alike.values()
    ]
