"""A test that replays a failure, and its source.

Text from a capture only ever becomes a literal, a part of the docstring, or a name that was
checked when it was read.
"""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._util.text import one_line
from pytest_cudarepro._writing.repro_file import (
    CONTROL,
    LINE_WIDTH,
    Marker,
    ReproFile,
    ReproTest,
    repro_marker,
)

MOST_LINES = 45
"""A longer replay is not written, as it could not be pasted into a report."""
_MAY_HOLD_THE_MISTAKE = (
    "If the mistake is the job's own, this replay holds it, and will go on failing after the job"
    " is fixed."
)


class CannotReplay(Exception):
    """No test can be made of the failure. The message says why, as a clause."""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """One candidate for the replay. It is not yet known to fail as the job did."""

    marker: Marker
    """It says in which processes the test runs."""
    fixture: str
    imports: frozenset[str]
    """The import statements that the body and the control need."""
    body: tuple[str, ...]
    calls: tuple[int, ...]
    """The lines of the body at which it must fail, counted from 0."""
    shrunk: str
    """What it calls, in words."""
    control: tuple[str, ...] = ()
    """The body of a second test, which should pass. It is empty if there is none."""
    control_name: str = ""
    holds_values: bool = False
    """Whether it has values from the job's data, which the user may not want to share."""
    caveat: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplayedBug:
    """What all drafts for one failure share."""

    url: str
    kind: Kind
    match: str | None
    symptom: str
    original: str
    """What the job called, in words."""
    variables: Mapping[str, str] = field(default_factory=dict)


def source(draft: Draft, bug: ReplayedBug, *, has_run: bool = True) -> str:
    """The text of the draft's file."""
    replay = ReproTest(
        name="test_replay",
        marker=repro_marker(bug.url, bug.kind, bug.match),
        fixture=draft.fixture,
        body=draft.body,
    )
    tests = [replay]
    if draft.control:
        control = ReproTest(
            name=f"test_{draft.control_name}",
            marker=CONTROL,
            fixture=draft.fixture,
            body=draft.control,
        )
        tests.append(control)
    file = ReproFile(
        docstring=_docstring(draft, bug, has_run=has_run),
        imports=draft.imports,
        markers=[draft.marker.with_variables(bug.variables)],
        tests=tests,
    )
    return file.render()


def lines_of_calls(draft: Draft, text: str) -> list[int]:
    """The numbers of the lines at which the draft must fail, in its source `text`."""
    line_of_def = text.split("\n").index(f"def test_replay({draft.fixture}):") + 1
    return [line_of_def + 1 + offset for offset in draft.calls]


def _docstring(draft: Draft, bug: ReplayedBug, *, has_run: bool) -> str:
    notes = [_MAY_HOLD_THE_MISTAKE]
    if draft.caveat:
        notes.append(draft.caveat)
    if draft.holds_values:
        notes.append("It holds values from the job's data.")
    if not has_run:
        notes.append("It has never run, so it is not known to reproduce.")
    lines = [
        one_line(bug.symptom, LINE_WIDTH - len('"""')),
        "",
        *_wrapped(f"Original: {bug.original}", most_lines=3),
        *_wrapped(f"Shrunk: {draft.shrunk}", most_lines=3),
        *_wrapped(" ".join(notes), most_lines=4),
    ]
    return "\n".join(lines)


def _wrapped(text: str, *, most_lines: int) -> list[str]:
    return textwrap.wrap(one_line(text, 1000), LINE_WIDTH, max_lines=most_lines, placeholder=" ...")
