"""Reading a test's plan, and the request to run it, off its pytest item."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters import interface
from pytest_cudarepro._adapters.interface import Adapter
from pytest_cudarepro._compat import plugins_api
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE, Machine
from pytest_cudarepro._isolation.parent.request import (
    Devices,
    Interpreter,
    PytestTest,
    RunRequest,
    RunSettings,
)
from pytest_cudarepro._isolation.protocol.convert import key_of
from pytest_cudarepro._isolation.protocol.parameters import values_of, wanted_of
from pytest_cudarepro._items import usage
from pytest_cudarepro._plan import markers, names, options
from pytest_cudarepro._plan.markers import Mark, Processes
from pytest_cudarepro._plan.plan import Plan, RankSpec, make_plan
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.unpatched import os

PLAN: pytest.StashKey[Plan | BadInput] = pytest.StashKey()
ABSENT_FROM: pytest.StashKey[frozenset[int]] = pytest.StashKey()
"""Under `--ranks`, the ranks that do not select a test."""
_ASKING_FOR_ISOLATION = frozenset({"ranks", "cuda_isolated", "sanitize", "gpu"})


def marks_of(item: pytest.Item) -> dict[str, list[Mark]]:
    """The marks of each of our names, the closest first."""
    ours = usage.spellings(item.config)
    closest_first = usage.closest_marks_first(item)
    if isinstance(item, pytest.Function) and hasattr(item, "callspec"):
        # pytest puts a function's marks before its parameter's.
        closest_first = [*item.callspec.marks, *closest_first]
    marks: dict[str, list[Mark]] = {}
    for mark in closest_first:
        if mark.name in ours:
            own_mark = Mark(name=mark.name, args=mark.args, kwargs=mark.kwargs)
            marks.setdefault(ours[mark.name], []).append(own_mark)
    return marks


def plan(item: pytest.Item) -> Plan | BadInput:
    """Make the plan, once, and add the automatic markers, which must not be read back."""
    if PLAN not in item.stash:
        try:
            made = _make_plan(item)
        except BadInput as error:
            item.stash[PLAN] = error
        else:
            item.stash[PLAN] = made
            _add_automatic_markers(item, made)
    return item.stash[PLAN]


def _make_plan(item: pytest.Item) -> Plan:
    values: dict[str, Any] = values_of(item)
    sanitize_all = None
    if tools := options.sanitizers(item.config):
        sanitize_all = markers.sanitize([*tools.own, tools.of_compute_sanitizer or ""])
    rank_all = None
    isolate_all = None
    if adapter_of(item) is None:  # a harness says for itself how many ranks it has
        rank_all = _rank_all(item.config)
        if options.flag(item.config, "--cuda-isolate-reuse"):
            isolate_all = Processes(reuse=True)
    made = make_plan(
        marks_of(item),
        usage.fixtures_of(item),
        backend=values.get(usage.BACKEND_PARAMETER),
        size=values.get(usage.SIZE_PARAMETER),
        sanitize_all=sanitize_all,
        ignore_all=tuple(item.config.getoption(options.dest("--sanitize-ignore")) or ()),
        rank_all=rank_all,
        isolate_all=isolate_all,
    )
    if usage.is_relaunched(item.config) and made.backend is None:
        return replace(made, rank_spec=None)
    return made


def _add_automatic_markers(item: pytest.Item, plan: Plan) -> None:
    ours = usage.spellings(item.config)
    for name in plan.automatic_markers:
        for spelling in (name, names.PREFIX + name):
            if spelling in ours:
                item.add_marker(spelling)


def absent_from(item: pytest.Item) -> frozenset[int]:
    return item.stash.get(ABSENT_FROM, frozenset())


def adapter_of(item: pytest.Item) -> Adapter | None:
    """Under `--adopt-ranks`, the adapter of the harness that a test was written for."""
    if options.flag(item.config, "--adopt-ranks") and "ranks" not in marks_of(item):
        return interface.adapter_of(item)
    return None


def _rank_all(config: pytest.Config) -> Processes | None:
    """What `--ranks` asks for every test."""
    size = usage.ranks_for_all(config)
    if size is None:
        return None
    backend = config.getoption("cudarepro_ranks_backend")
    if not backend:
        backend = options.choice(config, "cudarepro_ranks_backend")
    reuse = options.flag(config, "--ranks-reuse")
    return Processes(sizes=(size,), backends=(backend,), reuse=reuse)


def request_for(
    item: pytest.Item,
    plan: Plan,
    spec: RankSpec,
    files: tuple[Path, ...],
    allocation: GpuAllocation,
) -> RunRequest:
    """The request to run a test on the GPUs that are leased now."""
    swept = is_swept(item, plan)
    target = PytestTest(
        nodeid=item.nodeid,
        name=item.name,
        key=key_of(item),
        files=files,
        case=wanted_of(item),
        has_group="process_group" in plan.fixtures,
        swept_function=getattr(item, "obj", None) if swept else None,
        line=item.location[1],
        absent_from=absent_from(item),
    )
    return RunRequest(
        target=target,
        spec=spec,
        devices=_devices(plan, spec, allocation),
        interpreter=_interpreter(spec, allocation.machine),
        settings=_settings(item, spec, swept=swept),
        bug=plan.bug,
    )


def _devices(plan: Plan, spec: RankSpec, allocation: GpuAllocation) -> Devices:
    lease = ((LEASE_VARIABLE, os.environ.get(LEASE_VARIABLE)),)
    held = allocation.held
    if held is None:
        return Devices(gpus=(), visibility=(), lease=lease)
    # Under the test's own order, our numbers could name GPUs that it has not leased.
    reorders = any("CUDA_DEVICE_ORDER" in dict(env) for env in spec.envs)
    visibility = tuple(allocation.variables_for(held, by_uuid=reorders).items())
    if not plan.gpu:
        return Devices(gpus=(), visibility=visibility, lease=lease)
    return Devices(gpus=held, visibility=visibility, lease=lease)


def _interpreter(spec: RankSpec, machine: Machine) -> Interpreter:
    sanitizer = None
    if spec.sanitize:
        sanitizer = machine.find_sanitizer()
    return Interpreter(torch_version=machine.version("torch") or "", sanitizer=sanitizer)


def _settings(item: pytest.Item, spec: RankSpec, *, swept: bool) -> RunSettings:
    config = item.config
    own_timeout = timeout(item, spec, swept=swept)
    whole_timeout = own_timeout
    call_timeout = None
    if swept:
        whole_timeout = options.seconds(config, "cudarepro_timeout")
    elif not spec.timeout and plugins_api.timeout_plugin_limits_only_the_call(item):
        # The fixtures then get our own limit.
        whole_timeout += options.seconds(config, "cudarepro_timeout")
        call_timeout = own_timeout
    return RunSettings(
        timeout=whole_timeout,
        call_timeout=call_timeout,
        example_timeout=own_timeout,
        shrink_timeout=options.seconds(config, "cudarepro_shrink_timeout"),
        sweeps_all=options.flag(config, "--sweep-all"),
        check_leaks=options.flag(config, "--cuda-leaks"),
        locate=options.flag(config, "--cuda-locate"),
        post_mortem=config.getoption("usepdb", False),
        set_up_only=config.getoption("setuponly", False),
        shows_statistics=config.getoption("hypothesis_show_statistics", False),
    )


def timeout(item: pytest.Item, spec: RankSpec | None, *, swept: bool) -> float:
    """The seconds for the test, or for each example of a sweep."""
    if spec and spec.timeout:
        return spec.timeout
    if limit := plugins_api.timeout_plugin_limit(item):
        return limit
    if swept:
        return options.seconds(item.config, "cudarepro_example_timeout")
    return options.seconds(item.config, "cudarepro_timeout")


def is_swept(item: pytest.Item, plan: Plan) -> bool:
    """Whether the parent's Hypothesis is to send the test's examples to its ranks.

    A test that never asked for isolation keeps Hypothesis to itself, `st.data()` and all.
    """
    if not is_given(item):
        return False
    return bool(plan.fixtures) or not _ASKING_FOR_ISOLATION.isdisjoint(marks_of(item))


def is_given(item: pytest.Item) -> bool:
    """Whether the test is under Hypothesis's `@given`."""
    function = getattr(item, "obj", None)
    return hasattr(getattr(function, "hypothesis", None), "inner_test")
