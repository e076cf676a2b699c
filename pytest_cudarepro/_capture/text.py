"""Calls, ops and the state of each rank, in words."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.matching import Mismatch
from pytest_cudarepro._facts.call_text import call, group
from pytest_cudarepro._util.text import name_ranks, one_line, ranks_by_value

_MOST_LINES = 12


def difference(found: Mismatch) -> list[str]:
    """A line for each call that some ranks have made, those nearest to the culprit first."""
    sorts = {
        rank: (call(each), each.group, each.where, found.absent.get(rank))
        for rank, each in found.calls.items()
    }
    folded = sorted(
        ranks_by_value(sorts).items(),
        key=lambda item: (found.culprit not in item[1], found.culprit not in (item[0][3] or ())),
    )
    lines = []
    for (text, which, where, absent), ranks in folded[:_MOST_LINES]:
        verb = "called" if absent is None else "waits in" if len(ranks) == 1 else "wait in"
        lines.append(
            f"{_few(ranks)} {verb} {text} in {group(which)} at {where or 'an unknown line'}"
            + (f", for {_few(absent)}" if absent else "")
        )
    return lines + [f"and {len(folded) - _MOST_LINES} more"] * (len(folded) > _MOST_LINES)


def state(analysis: CaptureAnalysis, rank: int) -> str:
    """How it has ended, or where it is."""
    recording, standing = analysis.world.ranks[rank], analysis.ranks[rank]
    at = f" at {standing.where}" if standing.where else ""
    if fault := analysis.faults.get(rank):
        return f"{fault.kind}{f' ({fault.signal})' if fault.signal else ''}{at}"
    if standing.has_finished:
        return "finished"
    if recording.flaw:
        return "not known"
    if recording.gone_at:
        return f"ended{at}"
    if recording.host.is_live:
        return f"running{at}"
    return f"stopped{at}" if recording.host.state.cut else f"last seen{at}" if at else "not known"


def _few(ranks: Sequence[int] | frozenset[int]) -> str:
    return one_line(name_ranks(ranks), 80)
