"""All that must be known of a test to write its script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_cudarepro._export.calling import Hooks, Owner, OwnFixture
from pytest_cudarepro._plan.plan import Plan

FIXTURES = {
    "process_group": "group",
    "cuda_device": "device",
    "launch_blocking": "None",
    "shared_tmp_path": 'Path(folder, "shared")',
    "tmp_path": "Path(tempfile.mkdtemp(dir=folder))",
}
"""The fixtures that a script can stand in for, each with its code in the script's `call_test`."""


@dataclass(frozen=True, kw_only=True)
class Exportable:
    """One test, as pytest has collected it."""

    file: Path
    module: Mapping[str, object]
    """The names of its module, with their values."""
    function: str
    arguments: Sequence[str]
    owner: Owner | None
    steps: Sequence[OwnFixture | Hooks]
    """What sets it up, in pytest's order."""
    plan: Plan
    fixtures: Mapping[str, str]
    """The fixtures that the test or its own fixtures name, each with its name in `FIXTURES`."""
    cases: Sequence[Mapping[str, object]]
    """The other arguments, for each call."""
    timeout: float
    outcome: Literal["passed", "failed"] | None = None
    """How it has ended here, if it has run."""
