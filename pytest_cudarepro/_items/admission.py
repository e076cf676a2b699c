"""Deciding whether and where a test runs, and waiting for its GPUs."""

from __future__ import annotations

import inspect
import re
import sys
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
_SKIP_DECORATOR = re.compile(r"(?m)^\s*@(?:\w+\.)?mark\.skip\b")


@dataclass(frozen=True, kw_only=True)
class NotRunnable:
    """Why a test does not run."""

    outcome: Literal["skipped", "error", "failed"]
    reason: str
    missing_hardware: Shortfall | None = None
    to_install: tuple[str, ...] = ()
    """The packages that it lacks, if it lacks nothing else."""


@dataclass(frozen=True, kw_only=True)
class Admitted:
    """What is decided about one test."""

    plan: Plan
    obstacle: NotRunnable | None = None
    spec: RankSpec | None = None
    """The ranks that it runs in."""
    adapter: Adapter | None = None
    """For an adopted test, which runs in the parent, what takes its body to our ranks."""

    @property
    def runs_in_parent(self) -> bool:
        return self.obstacle is None and self.spec is None


def admit(
    item: pytest.Item, executor: Executor, allocation: GpuAllocation, *, isolate: bool
) -> Admitted:
    """Decide on a test that is neither adopted nor for several hosts, and lease its GPUs."""
    plan = _plan_of(item)
    if isinstance(plan, BadInput):
        executor.end_series()
        return _with_wrong_markers(item, plan)
    if isolate and plan.rank_spec is None:
        plan = replace(plan, rank_spec=RankSpec())
    ahead = executor.ahead
    if ahead and ahead.item is item:
        return Admitted(plan=plan, spec=ahead.request.spec)  # on the lease of its series
    executor.end_series()
    if plan is not NO_PLAN:
        obstacle = why_not_runnable(item, plan, allocation)
        if obstacle:
            return Admitted(plan=plan, obstacle=obstacle)
    return with_gpus(item, plan, executor, allocation)


def with_gpus(
    item: pytest.Item, plan: Plan, executor: Executor, allocation: GpuAllocation
) -> Admitted:
    """Admit a test that can run, once it has its GPUs."""
    if plan.gpu is None and allocation.choice is None:
        return Admitted(plan=plan, spec=plan.rank_spec)
    try:
        return Admitted(plan=plan, spec=_lease(item, plan, executor, allocation))
    except (BadInput, OSError) as error:
        return Admitted(plan=plan, obstacle=_error(f"could not lease GPUs: {error}"))


def adopt(item: pytest.Item, allocation: GpuAllocation) -> Admitted | str | None:
    """Decide on a test of another harness, or give a notice of why it is left to that harness.

    The result is `None` for any other test.
    """
    adapter = planning.adapter_of(item)
    if adapter is None:
        return None
    if misfit := adapter.misfit(item):
        return f"--adopt-ranks left tests of {adapter.name} to that harness, because {misfit}"
    plan = _plan_of(item)
    if isinstance(plan, BadInput):
        return _with_wrong_markers(item, plan)
    with_ranks = plan
    if plan.rank_spec is None:  # it is not isolated itself, but it has ranks
        with_ranks = replace(plan, rank_spec=RankSpec())
    if obstacle := why_not_runnable(item, with_ranks, allocation):
        return Admitted(plan=plan, obstacle=obstacle)
    return Admitted(plan=plan, adapter=adapter)


def why_not_runnable(
    item: pytest.Item, plan: Plan, allocation: GpuAllocation
) -> NotRunnable | None:
    unmet = _unmet(item, plan, allocation)
    if unmet is None and not _is_surely_skipped(item, plan):
        return None
    # The test's own reason to skip comes first.
    if own_skip := _own_skip(item):
        return own_skip
    return unmet


def _with_wrong_markers(item: pytest.Item, mistake: BadInput) -> Admitted:
    obstacle = _own_skip(item)
    if obstacle is None:
        obstacle = _error(f"{item.nodeid}: {mistake}")
    return Admitted(plan=NO_PLAN, obstacle=obstacle)


def _own_skip(item: pytest.Item) -> NotRunnable | None:
    """What the test's skip marks say, where the parent may safely ask them."""
    for mark in item.iter_markers("skipif"):
        conditions = [*mark.args, mark.kwargs.get("condition")]
        if any(isinstance(condition, str) for condition in conditions):
            return None  # code in a string could start CUDA here
    try:
        reason = pytest_api.skip_reason(item)
    except (Exception, pytest.fail.Exception) as error:
        return _error(str(error))
    if reason is None:
        return None
    return _skip(reason)


def _is_surely_skipped(item: pytest.Item, plan: Plan) -> bool:
    """Whether a skip mark holds in the ranks too, so that they need not start."""
    if not item.get_closest_marker("skip"):
        return False
    spec = plan.rank_spec
    has_own_variables = spec is not None and (spec.backend is not None or any(spec.envs))
    if not has_own_variables:
        return True
    # A mark that code has added may rest on those variables. A decorator does not.
    if not isinstance(item, pytest.Function):
        return False
    try:
        decorators = inspect.getsource(item.function).partition("def ")[0]
    except (OSError, TypeError):
        return False
    return _SKIP_DECORATOR.search(decorators) is not None


def _unmet(item: pytest.Item, plan: Plan, allocation: GpuAllocation) -> NotRunnable | None:
    if plan.rank_spec and sys.platform != "linux":
        return _skip(f"needs Linux to isolate the test; found {sys.platform}")
    torchrun = allocation.machine.torchrun
    if problem := _problem_with_hosts(item, plan, torchrun):
        return _error(f"{item.nodeid}: ranks(hosts={plan.hosts}) {problem}")
    if torchrun and torchrun.local_rank != 0 and _asks_for_the_plugin(item):
        return _skip(
            "under torchrun this test runs once on each host, in the pytest of local rank 0;"
            f" this one has local rank {torchrun.local_rank}"
        )
    if _names_its_own_devices(plan):
        return _error(
            f"{item.nodeid}: env: expected no CUDA_VISIBLE_DEVICES, which could name GPUs that this"
            " test may not use; ask for GPUs with the gpu marker"
        )
    return _lacking(item.config, plan, allocation)


def _problem_with_hosts(item: pytest.Item, plan: Plan, torchrun: Torchrun | None) -> str | None:
    if plan.hosts == 1:
        return None
    if planning.is_swept(item, plan):
        return "cannot be used with @given, whose examples cross processes only as pickles"
    if torchrun is None or plan.hosts > torchrun.hosts:
        return None  # too few hosts are a lack of hardware
    if hasattr(item.config, "workerinput"):
        return "cannot be used under xdist; run it without -n"
    if not torchrun.has_store:
        return "needs torchrun's store; unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
    return None


def _names_its_own_devices(plan: Plan) -> bool:
    """Whether the test's variables could show it GPUs other than those that it may use."""
    if plan.rank_spec is None:
        return False
    values = set()
    for env in plan.rank_spec.envs:
        values |= {value for name, value in env if name == "CUDA_VISIBLE_DEVICES"}
    if not values:
        return False
    if plan.gpu:
        return True
    hides_all = values == {""}
    return not hides_all and "CUDA_VISIBLE_DEVICES" in os.environ


def _lacking(config: pytest.Config, plan: Plan, allocation: GpuAllocation) -> NotRunnable | None:
    """All that the test needs and does not have: hardware, packages, and leave for a hazard."""
    gpus = allocation.usable if plan.gpu else ()  # looking them up loads NVML
    lacks = shortfalls(plan, allocation.machine, gpus, share=options.flag(config, "--share-gpus"))
    reasons = [str(lack) for lack in lacks]
    is_held_back = False
    if plan.bug and plan.bug.hazard and not options.flag(config, "--repro-hazards"):
        is_held_back = True
        reasons.append(f"needs --repro-hazards: {plan.bug.hazard}")
    if not reasons:
        return None
    to_install = tuple(lack.to_install for lack in lacks if lack.to_install)
    if len(to_install) < len(reasons):  # installing them would not let it run
        to_install = ()
    skip = NotRunnable(
        outcome="skipped",
        reason=". Also ".join(reasons),
        missing_hardware=next((lack for lack in lacks if lack.is_hardware), None),
        to_install=to_install,
    )
    if skip.missing_hardware and not is_held_back and options.flag(config, "--strict-hardware"):
        return replace(skip, outcome="failed", reason=f"{skip.reason} (--strict-hardware)")
    return skip


def _skip(reason: str) -> NotRunnable:
    return NotRunnable(outcome="skipped", reason=reason)


def _error(reason: str) -> NotRunnable:
    return NotRunnable(outcome="error", reason=reason)


def _asks_for_the_plugin(item: pytest.Item) -> bool:
    config = item.config
    if usage.users(config, [item]) or usage.ranks_for_all(config):
        return True
    return planning.adapter_of(item) is not None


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
