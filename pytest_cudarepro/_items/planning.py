"""Reading a test's plan, and the request to run it, off its pytest item."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters import interface
from pytest_cudarepro._adapters.interface import Adapter
from pytest_cudarepro._compat import plugins_api
from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.machine import LEASE_VARIABLE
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
from pytest_cudarepro._plan import names, options
from pytest_cudarepro._plan.markers import Mark, Processes, Sanitize
from pytest_cudarepro._plan.plan import Plan, RankSpec, make_plan
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.unpatched import os

PLAN: pytest.StashKey[Plan | BadInput] = pytest.StashKey()
ABSENT_FROM: pytest.StashKey[frozenset[int]] = pytest.StashKey()
"""Under `--ranks`, the ranks that do not select a test."""


def marks_of(item: pytest.Item) -> dict[str, list[Mark]]:
    """The marks of each of our names, the closest first."""
    ours = usage.spellings(item.config)
    of_parameter = (
        item.callspec.marks
        if isinstance(item, pytest.Function) and hasattr(item, "callspec")
        else []
    )
    marks: dict[str, list[Mark]] = {}
    # pytest puts a function's marks before its parameter's.
    for mark in [*of_parameter, *usage.closest_marks_first(item)]:
        if mark.name in ours:
            marks.setdefault(ours[mark.name], []).append(Mark(mark.name, mark.args, mark.kwargs))
    return marks


def plan(item: pytest.Item) -> Plan | BadInput:
    """Make the plan, once, and add the automatic markers, which must not be read back."""
    if PLAN not in item.stash:
        tool = item.config.getoption("cudarepro_sanitize")
        values: dict[str, Any] = values_of(item)
        try:
            item.stash[PLAN] = made = make_plan(
                marks_of(item),
                usage.fixtures_of(item),
                backend=values.get(usage.BACKEND_PARAMETER),
                size=values.get(usage.SIZE_PARAMETER),
                sanitize_all=Sanitize(tool) if tool else None,
                rank_all=None if adapter_of(item) else _rank_all(item.config),
            )
        except BadInput as error:
            item.stash[PLAN] = error
        else:
            for name in made.automatic_markers:
                for spelling in {name, names.PREFIX + name} & usage.spellings(item.config).keys():
                    item.add_marker(spelling)
    return item.stash[PLAN]


def absent_from(item: pytest.Item) -> frozenset[int]:
    return item.stash.get(ABSENT_FROM, frozenset())


def adapter_of(item: pytest.Item) -> Adapter | None:
    """Under `--adopt-ranks`, the adapter of the harness that a test was written for."""
    is_wanted = options.flag(item.config, "--adopt-ranks") and "ranks" not in marks_of(item)
    return interface.adapter_of(item) if is_wanted else None


def _rank_all(config: pytest.Config) -> Processes | None:
    if (size := usage.ranks_for_all(config)) is None:
        return None
    name = "cudarepro_ranks_backend"
    backend = config.getoption(name) or options.choice(config, name)
    return Processes((size,), (backend,), reuse=options.flag(config, "--ranks-reuse"))


def request_for(
    item: pytest.Item,
    plan: Plan,
    spec: RankSpec,
    files: tuple[Path, ...],
    allocation: GpuAllocation,
) -> RunRequest:
    """The request to run a test on the GPUs that are leased now."""
    config, machine, held, swept = (
        item.config,
        allocation.machine,
        allocation.held,
        is_swept(item, plan),
    )
    # Under the test's own order, our numbers could name GPUs that it has not leased.
    reorders = any("CUDA_DEVICE_ORDER" in dict(env) for env in spec.envs)
    visibility = {} if held is None else allocation.variables_for(held, by_uuid=reorders)
    own_timeout = timeout(item, spec, swept=swept)
    spares_fixtures = not spec.timeout and plugins_api.timeout_plugin_limits_only_the_call(item)
    if swept:
        whole_timeout = options.seconds(config, "cudarepro_timeout")
    elif spares_fixtures:
        whole_timeout = options.seconds(config, "cudarepro_timeout") + own_timeout
    else:
        whole_timeout = own_timeout
    return RunRequest(
        PytestTest(
            item.nodeid,
            item.name,
            key_of(item),
            files,
            wanted_of(item),
            "process_group" in plan.fixtures,
            getattr(item, "obj", None) if swept else None,
            line=item.location[1],
            absent_from=absent_from(item),
        ),
        spec,
        Devices(
            held if held and plan.gpu else (),
            tuple(visibility.items()),
            ((LEASE_VARIABLE, os.environ.get(LEASE_VARIABLE)),),
        ),
        Interpreter(
            machine.version("torch") or "", machine.find_sanitizer() if spec.sanitize else None
        ),
        RunSettings(
            timeout=whole_timeout,
            call_timeout=own_timeout if spares_fixtures and not swept else None,
            example_timeout=own_timeout,
            shrink_timeout=options.seconds(config, "cudarepro_shrink_timeout"),
            check_leaks=options.flag(config, "--cuda-leaks"),
            locate=options.flag(config, "--cuda-locate"),
            post_mortem=config.getoption("usepdb", False),
            set_up_only=config.getoption("setuponly", False),
        ),
        plan.bug,
    )


def timeout(item: pytest.Item, spec: RankSpec | None, *, swept: bool) -> float:
    """The seconds for the test, or for each example of a sweep."""
    return (
        (spec and spec.timeout)
        or plugins_api.timeout_plugin_limit(item)
        or options.seconds(
            item.config, "cudarepro_example_timeout" if swept else "cudarepro_timeout"
        )
    )


def is_swept(item: pytest.Item, plan: Plan) -> bool:
    """A test that never asked for isolation keeps Hypothesis to itself, st.data() and all."""
    asking = {"ranks", "cuda_isolated", "sanitize", "gpu"}
    return is_given(item) and bool(plan.fixtures or asking & marks_of(item).keys())


def is_given(item: pytest.Item) -> bool:
    return hasattr(getattr(getattr(item, "obj", None), "hypothesis", None), "inner_test")
