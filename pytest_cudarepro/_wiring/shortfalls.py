"""All that a machine lacks for a test. Both a run and `cudarepro list --runs-here` ask this."""

from __future__ import annotations

import os
from collections.abc import Sequence

from pytest_cudarepro._hardware import requirements
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.requirements import Shortfall
from pytest_cudarepro._plan import Plan


def shortfalls(
    plan: Plan, machine: Machine, gpus: Sequence[Gpu], *, share: bool = False
) -> list[Shortfall]:
    of_gpus = requirements.gpu_shortfall(plan, machine, gpus, share)
    found = [*filter(None, [of_gpus]), *requirements.version_shortfalls(plan, machine)]
    if plan.launch and plan.launch.sanitize:
        from pytest_cudarepro._diagnosis import sanitizer

        if not sanitizer.find(os.environ):
            found.append(Shortfall("compute-sanitizer", sanitizer.NONE_FOUND))
    return found
