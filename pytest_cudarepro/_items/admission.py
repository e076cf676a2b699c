"""Deciding whether and where a test runs, and waiting for its GPUs."""

from __future__ import annotations

import inspect
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import pytest

from pytest_cudarepro._adapters.interface import Adapter
from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._execution.executor import Executor
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.requirements import Shortfall, attainable, shortfalls
from pytest_cudarepro._hardware.torchrun import Torchrun
from pytest_cudarepro._items import planning, usage
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.unpatched import os

NO_PLAN = Plan()


@dataclass(frozen=True)
class NotRunnable:
    """Why a test does not run."""

    outcome: Literal["skipped", "error", "failed"]
    reason: str
    missing_hardware: Shortfall | None = None
    to_install: tuple[str, ...] = ()
    """The packages that it lacks, if it lacks nothing else."""


@dataclass(frozen=True)
class Admitted:
    """What is decided about one test."""

    plan: Plan
    obstacle: NotRunnable | None = None
    spec: RankSpec | None = None
    adapter: Adapter | None = None
    """It runs in the parent, and this adapter takes its body to our ranks."""

    @property
    def runs_in_parent(self) -> bool:
        return self.obstacle is None and self.spec is None


def admit(
    item: pytest.Item, executor: Executor, allocation: GpuAllocation, *, isolate: bool
) -> Admitted:
    planned = _plan_of(item)
    plan = NO_PLAN if isinstance(planned, BadInput) else planned
    if isolate and plan.rank_spec is None:
        plan = replace(plan, rank_spec=RankSpec())
    if (ahead := executor.ahead) and ahead.item is item:
        return Admitted(plan, spec=ahead.request.spec)  # on the lease of its series
    executor.end_series()
    checked = planned if isinstance(planned, BadInput) else plan
    if checked is not NO_PLAN and (obstacle := why_not_runnable(item, checked, allocation)):
        return Admitted(plan, obstacle)
    return with_gpus(item, plan, executor, allocation)


def with_gpus(
    item: pytest.Item, plan: Plan, executor: Executor, allocation: GpuAllocation
) -> Admitted:
    if plan.gpu is None and allocation.choice is None:
        return Admitted(plan, spec=plan.rank_spec)
    try:
        return Admitted(plan, spec=_lease(item, plan, executor, allocation))
    except (BadInput, OSError) as error:
        return Admitted(plan, NotRunnable("error", f"could not lease GPUs: {error}"))


def adopt(item: pytest.Item, allocation: GpuAllocation) -> Admitted | str | None:
    """A test of another harness, or a notice that says why it is left to that harness."""
    if (adapter := planning.adapter_of(item)) is None:
        return None
    if misfit := adapter.misfit(item):
        return f"--adopt-ranks left tests of {adapter.name} to that harness, because {misfit}"
    planned = _plan_of(item)
    plan = NO_PLAN if isinstance(planned, BadInput) else planned
    # It is not isolated itself, but it has ranks.
    checked = (
        planned
        if isinstance(planned, BadInput) or plan.rank_spec
        else replace(plan, rank_spec=RankSpec())
    )
    if obstacle := why_not_runnable(item, checked, allocation):
        return Admitted(plan, obstacle)
    return Admitted(plan, adapter=adapter)


def why_not_runnable(
    item: pytest.Item, plan: Plan | BadInput, allocation: GpuAllocation
) -> NotRunnable | None:
    if isinstance(plan, BadInput):
        found: NotRunnable | None = NotRunnable("error", f"{item.nodeid}: {plan}")
    else:
        found = _unmet(item, plan, allocation)
    if found is None and not _is_surely_skipped(item, plan):
        return None
    # The test's own reason to skip comes first. One that is code in a string stays unevaluated:
    # it could start CUDA here.
    conditions = [
        each
        for mark in item.iter_markers("skipif")
        for each in (*mark.args, mark.kwargs.get("condition"))
    ]
    if not any(isinstance(each, str) for each in conditions):
        try:
            reason = pytest_api.skip_reason(item)
        except (Exception, pytest.fail.Exception) as error:
            return NotRunnable("error", str(error))
        if reason is not None:
            return NotRunnable("skipped", reason)
    return found


def _is_surely_skipped(item: pytest.Item, plan: Plan | BadInput) -> bool:
    """A skip mark that code has added may rest on variables that only the ranks have."""
    if not item.get_closest_marker("skip"):
        return False
    spec = plan.rank_spec if isinstance(plan, Plan) else None
    if spec is None or not (spec.backend or any(spec.envs)):
        return True
    with suppress(OSError, TypeError):
        source = inspect.getsource(item.function) if isinstance(item, pytest.Function) else ""
        return bool(re.search(r"(?m)^\s*@(?:\w+\.)?mark\.skip\b", source.partition("def ")[0]))
    return False


def _unmet(item: pytest.Item, plan: Plan, allocation: GpuAllocation) -> NotRunnable | None:
    config, spec = item.config, plan.rank_spec
    if spec and sys.platform != "linux":
        return NotRunnable("skipped", f"needs Linux to isolate the test; found {sys.platform}")
    if obstacle := _under_torchrun(item, plan, allocation.machine.torchrun):
        return obstacle
    devices = (
        {value for env in spec.envs for name, value in env if name == "CUDA_VISIBLE_DEVICES"}
        if spec
        else set()
    )
    if devices and (plan.gpu or (devices != {""} and "CUDA_VISIBLE_DEVICES" in os.environ)):
        return NotRunnable(
            "error",
            f"{item.nodeid}: env: expected no CUDA_VISIBLE_DEVICES, which could name GPUs that this"
            " test may not use; ask for GPUs with the gpu marker",
        )
    share = options.flag(config, "--share-gpus")
    gpus = allocation.usable if plan.gpu else ()  # looking them up loads NVML
    lacking = shortfalls(plan, allocation.machine, gpus, share=share)
    reasons = list(map(str, lacking))
    missing_hardware = next((each for each in lacking if each.is_hardware), None)
    held_back = plan.bug and plan.bug.hazard and not options.flag(config, "--repro-hazards")
    if plan.bug and held_back:
        reasons.append(f"needs --repro-hazards: {plan.bug.hazard}")
    if not reasons:
        return None
    packages = tuple(each.to_install for each in lacking if each.to_install)
    to_install = packages if len(packages) == len(reasons) else ()
    skip = NotRunnable("skipped", ". Also ".join(reasons), missing_hardware, to_install)
    if missing_hardware and not held_back and options.flag(config, "--strict-hardware"):
        return replace(skip, outcome="failed", reason=f"{skip.reason} (--strict-hardware)")
    return skip


def _under_torchrun(item: pytest.Item, plan: Plan, torchrun: Torchrun | None) -> NotRunnable | None:
    config, problem = item.config, None
    if plan.hosts > 1 and planning.is_swept(item, plan):
        problem = "cannot be used with @given, whose examples cross processes only as pickles"
    elif torchrun and 1 < plan.hosts <= torchrun.hosts:
        if hasattr(config, "workerinput"):
            problem = "cannot be used under xdist; run it without -n"
        elif not torchrun.has_store:
            problem = "needs torchrun's store; unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
    if problem:
        return NotRunnable("error", f"{item.nodeid}: ranks(hosts={plan.hosts}) {problem}")
    if torchrun and torchrun.local_rank and _asks_for_the_plugin(item):
        return NotRunnable(
            "skipped",
            "under torchrun this test runs once on each host, in the pytest of local rank 0;"
            f" this one has local rank {torchrun.local_rank}",
        )
    return None


def _asks_for_the_plugin(item: pytest.Item) -> bool:
    config = item.config
    return bool(
        usage.users(config, [item]) or usage.ranks_for_all(config) or planning.adapter_of(item)
    )


def _plan_of(item: pytest.Item) -> Plan | BadInput:
    # Markers that other plugins added after ours ran count too.
    if (
        planning.PLAN in item.stash
        or usage.isolates_all(item.config)
        or usage.users(item.config, [item])
    ):
        return planning.plan(item)
    return NO_PLAN


def _lease(
    item: pytest.Item, plan: Plan, executor: Executor, allocation: GpuAllocation
) -> RankSpec | None:
    """Wait for the test's GPUs. If the parent cannot see just those, the test needs a rank."""
    needs = attainable(plan, allocation.usable, options.flag(item.config, "--share-gpus"))
    placement = allocation.place(needs, isolated=plan.rank_spec is not None)
    executor.lease(item.nodeid, placement)
    if placement.in_child:
        return plan.rank_spec or RankSpec()
    if plan.gpu:
        item.config.stash[usage.OWN_GPUS] = allocation.held or ()
    return None
