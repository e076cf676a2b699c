"""A test that replays a failure, and its source.

Text from a capture only ever becomes a literal, or a name that was checked when it was read.
"""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._util.text import one_line
from pytest_cudarepro._writing.scaffold import literal

MOST_LINES = 45
_WIDTH = 100
_IMPORTS = {"dist.": "import torch.distributed as dist", "torch.": "import torch"}


class CannotReplay(Exception):
    """Its message says why, as a clause."""


@dataclass(frozen=True)
class Draft:
    marker: str
    options: tuple[str, ...]
    fixture: str
    body: tuple[str, ...]
    calls: tuple[int, ...]
    """The lines of the body at which it must fail, or wait."""
    shrunk: str
    control: tuple[str, ...] = ()
    control_name: str = ""
    holds_values: bool = False
    caveat: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplayedBug:
    """What all drafts for one failure share."""

    url: str
    kind: Kind
    match: str | None
    symptom: str
    original: str
    variables: Mapping[str, str] = field(default_factory=dict)


def source(draft: Draft, bug: ReplayedBug, *, has_run: bool = True) -> str:
    options = [*draft.options, *[f"env={json.dumps(bug.variables)}"] * bool(bug.variables)]
    arguments = [literal(bug.url), f'expect="{bug.kind}"']
    arguments += [f"match={literal(bug.match)}"] if bug.match else []
    arguments.append('cause="hypothesis"')
    repro = [f"@pytest.mark.repro({', '.join(arguments)})"]
    if len(repro[0]) > _WIDTH:
        repro = ["@pytest.mark.repro(", f"    {', '.join(arguments)}", ")"]
    if len(repro[1:2] and repro[1]) > _WIDTH:
        repro[1:2] = [f"    {each}," for each in arguments]
    code = "\n".join([*draft.body, *draft.control])
    lines = [
        *_docstring(draft, bug, has_run),
        "",
        "import pytest",
        *sorted(line for name, line in _IMPORTS.items() if name in code),
        "",
        f"pytestmark = pytest.mark.{draft.marker}({', '.join(options)})",
        *("", "", *repro),
        *_function("replay", draft.fixture, draft.body),
    ]
    if draft.control:
        lines += ["", "", "@pytest.mark.control"]
        lines += _function(draft.control_name, draft.fixture, draft.control)
    return "\n".join(lines) + "\n"


def lines_of_calls(draft: Draft, text: str) -> list[int]:
    start = text.splitlines().index(f"def test_replay({draft.fixture}):") + 2
    return [start + line for line in draft.calls]


def _function(name: str, fixture: str, body: tuple[str, ...]) -> list[str]:
    return [f"def test_{name}({fixture}):", *(f"    {line}" for line in body)]


def _docstring(draft: Draft, bug: ReplayedBug, has_run: bool) -> list[str]:
    notes = [
        "If the mistake is the job's own, this replay holds it, and will go on failing after the"
        " job"
        " is fixed.",
        draft.caveat,
        "It holds values from the job's data." * draft.holds_values,
        "It has never run, so it is not known to reproduce." * (not has_run),
    ]
    return [
        f'"""{_plain(bug.symptom, _WIDTH - 3)}',
        "",
        *_wrapped(f"Original: {bug.original}", 3),
        *_wrapped(f"Shrunk: {draft.shrunk}", 3),
        *_wrapped(" ".join(filter(None, notes)), 4),
        '"""',
    ]


def _wrapped(text: str, lines: int) -> list[str]:
    return textwrap.wrap(_plain(text, 1000), _WIDTH, max_lines=lines, placeholder=" ...")


def _plain(text: str, limit: int) -> str:
    """Nothing in it can end a docstring, or declare the file's encoding."""
    return re.sub(r'["\\]|(?<=coding)[:=]', "'", one_line(text, limit))
