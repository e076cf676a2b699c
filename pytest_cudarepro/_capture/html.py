"""A capture as one page: a row for each set of equal ranks, with their last calls."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_cudarepro._capture import report, text
from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Call, Group
from pytest_cudarepro._util.html import Markup, document, element
from pytest_cudarepro._util.privacy import credentials_in
from pytest_cudarepro._util.text import name_ranks, one_line, ranks_by_value

_BEFORE, _AFTER = 4, 2
_STYLE = """
div { overflow-x: auto; }
td { font-size: 13px; overflow-wrap: anywhere; min-width: 7rem; }
th { min-width: 5rem; }
.differs { background: #e8a00040; outline: 2px solid #c80; outline-offset: -2px; }
.blamed th, .blamed .differs { background: #e0303040; outline-color: #d33; }
"""


class _Cell(NamedTuple):
    title: str = ""
    lines: tuple[str, ...] = ()


class _Row(NamedTuple):
    before: tuple[_Cell, ...]
    at_difference: _Cell
    after: tuple[_Cell, ...]
    state: str
    is_blamed: bool


def page(analysis: CaptureAnalysis, facts: dict[str, Any]) -> str:
    """`facts` are those of `report.to_json`."""
    rows = ranks_by_value({rank: _row(analysis, rank) for rank in analysis.ranks})
    before = max((len(row.before) for row in rows), default=0)
    after = max((len(row.after) for row in rows), default=0)
    head = [
        element("th", "Ranks"),
        *[element("th", "Last calls, the oldest first", colspan=str(before))] * bool(before),
        *[element("th", "First difference")] * bool(analysis.difference),
        *[element("th", "Later calls", colspan=str(after))] * bool(after),
        element("th", "State"),
    ]
    body = [
        element(
            "tr",
            element(
                "th",
                one_line(name_ranks(ranks), 300),
                *[element("small", "the cause")] * row.is_blamed,
            ),
            *map(_cell, [_Cell()] * (before - len(row.before)) + list(row.before)),
            *[_cell(row.at_difference, is_marked=True)] * bool(analysis.difference),
            *map(_cell, list(row.after) + [_Cell()] * (after - len(row.after))),
            element("td", row.state),
            class_="blamed" * row.is_blamed,
        )
        for row, ranks in sorted(rows.items(), key=lambda item: not item[0].is_blamed)
    ]
    if missing := analysis.world.missing:
        gap = element(
            "td", "not recorded", colspan=str(before + after + bool(analysis.difference) + 1)
        )
        body.append(element("tr", element("th", one_line(name_ranks(missing), 300)), gap))
    title = report.headline(facts)
    # A page is made to be shared, and an error's message may quote a token.
    explanation = credentials_in(os.environ).hide("\n".join(report.explanation(facts)))
    return document(
        title,
        _STYLE,
        element("h1", title),
        element("div", element("table", element("tr", *head), *body)),
        element("pre", explanation),
    )


def _row(analysis: CaptureAnalysis, rank: int) -> _Row:
    calls, difference = list(analysis.ranks[rank].calls), analysis.difference
    names = _names_of({call.group for call in calls})
    marked = difference.calls.get(rank) if difference else None
    position = calls.index(marked) if marked else len(calls)
    is_awaited = difference and any(rank in absent for absent in difference.absent.values())
    return _Row(
        tuple(_of_call(call, rank, names) for call in calls[:position][-_BEFORE:]),
        _of_call(marked, rank, names) if marked else _Cell("no call" if is_awaited else ""),
        tuple(_of_call(call, rank, names) for call in calls[position + 1 :][:_AFTER]),
        text.state(analysis, rank),
        analysis.finding is not None
        and analysis.finding.fault.rank == rank
        and not analysis.finding.on_all_ranks,
    )


def _of_call(call: Call, rank: int, names: Mapping[Group, str]) -> _Cell:
    """It leaves out what differs between ranks that do the same, such as each one's own group."""
    peer = ""
    if call.peer is not None and call.is_between_two:
        peer = f"{'to' if call.name == 'send' else 'from'} own rank {call.peer - rank:+}"
    lines = call_text.layouts(call), peer, names[call.group], call.where or ""
    return _Cell(f"{call.name} #{call.number}", tuple(one_line(each) for each in lines if each))


def _names_of(groups: set[Group]) -> dict[Group, str]:
    """A group with no name is known by its size, unless the rank has another of that size."""
    sizes = Counter(len(group.members) for group in groups if not group.name)

    def name(group: Group) -> str:
        number = f"{group.id}, " * (sizes[len(group.members)] > 1)
        return f"{group.name} group" if group.name else f"group {number}of {len(group.members)}"

    return {group: name(group) for group in groups}


def _cell(cell: _Cell, *, is_marked: bool = False) -> Markup:
    lines = (element("small", line) for line in cell.lines)
    marks = "differs" if is_marked and cell.title else ""
    return element("td", element("b", cell.title), *lines, class_=marks)
