"""Reading a test's plan off its pytest item, and deciding whether it can run here."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, replace
from typing import Literal

import pytest

from pytest_cudarepro import _names, _options, _pytest_api
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._markers import Mark, Sanitize
from pytest_cudarepro._plan import Launch, Plan, make_plan
from pytest_cudarepro._wiring import usage
from pytest_cudarepro._wiring.hardware import Hardware
from pytest_cudarepro._wiring.shortfalls import shortfalls

PLAN: pytest.StashKey[Plan | BadInput] = pytest.StashKey()


@dataclass(frozen=True)
class Obstacle:
    """Why a test does not run."""

    outcome: Literal["skipped", "error", "failed"]
    reason: str
    missing_hardware: str | None = None


def marks_of(item: pytest.Item) -> dict[str, Mark]:
    """The closest mark of each of our names. pytest puts a function's before its parameter's."""
    ours = usage.spellings(item.config)
    of_parameter = (
        item.callspec.marks
        if isinstance(item, pytest.Function) and hasattr(item, "callspec")
        else []
    )
    return {
        ours[mark.name]: Mark(mark.name, mark.args, mark.kwargs)
        for mark in reversed([*of_parameter, *item.iter_markers()])
        if mark.name in ours
    }


def plan(item: pytest.Item) -> Plan | BadInput:
    """Make the plan, once, and add the automatic markers, which must not be read back."""
    if PLAN not in item.stash:
        tool = item.config.getoption("cudarepro_sanitize")
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        try:
            item.stash[PLAN] = made = make_plan(
                marks_of(item),
                usage.fixtures_of(item),
                backend=parameters.get(usage.BACKEND_PARAMETER),
                sanitize_all=Sanitize(tool) if tool else None,
            )
        except BadInput as error:
            item.stash[PLAN] = error
        else:
            for name in made.automatic_markers:
                for spelling in {name, _names.PREFIX + name} & usage.spellings(item.config).keys():
                    item.add_marker(spelling)
    return item.stash[PLAN]


def obstacle(item: pytest.Item, plan: Plan | BadInput, hardware: Hardware) -> Obstacle | None:
    if isinstance(plan, BadInput):
        found: Obstacle | None = Obstacle("error", f"{item.nodeid}: {plan}")
    else:
        found = _unmet(item, plan, hardware)
    if found is None and not item.get_closest_marker("skip"):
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
            reason = _pytest_api.skip_reason(item)
        except (Exception, pytest.fail.Exception) as error:
            return Obstacle("error", str(error))
        if reason is not None:
            return Obstacle("skipped", reason)
    return found


def _unmet(item: pytest.Item, plan: Plan, hardware: Hardware) -> Obstacle | None:
    config, launch = item.config, plan.launch
    if launch and sys.platform != "linux":
        return Obstacle("skipped", f"needs Linux to isolate the test; found {sys.platform}")
    devices = (
        {value for env in launch.envs for name, value in env if name == "CUDA_VISIBLE_DEVICES"}
        if launch
        else set()
    )
    if devices and (plan.gpu or (devices != {""} and "CUDA_VISIBLE_DEVICES" in os.environ)):
        return Obstacle(
            "error",
            f"{item.nodeid}: env: expected no CUDA_VISIBLE_DEVICES, which could name GPUs that this"
            " test may not use; ask for GPUs with the gpu marker",
        )
    share = _options.flag(config, "--share-gpus")
    gpus = hardware.usable if plan.gpu else ()  # looking them up loads NVML
    lacking = shortfalls(plan, hardware.machine, gpus, share=share)
    reasons = list(map(str, lacking))
    missing_hardware = next((each.needs for each in lacking if each.is_hardware), None)
    held_back = plan.bug and plan.bug.hazard and not _options.flag(config, "--repro-hazards")
    if plan.bug and held_back:
        reasons.append(f"needs --repro-hazards: {plan.bug.hazard}")
    if not reasons:
        return None
    skip = Obstacle("skipped", ". Also ".join(reasons), missing_hardware)
    if missing_hardware and not held_back and _options.flag(config, "--strict-hardware"):
        return replace(skip, outcome="failed", reason=f"{skip.reason} (--strict-hardware)")
    return skip


def timeout(item: pytest.Item, launch: Launch | None, *, swept: bool) -> float:
    """The seconds for the test, or for each example of a sweep."""
    return (
        (launch and launch.timeout)
        or _pytest_api.timeout_plugin_limit(item)
        or _options.seconds(
            item.config, "cudarepro_example_timeout" if swept else "cudarepro_timeout"
        )
    )


def is_swept(item: pytest.Item, plan: Plan) -> bool:
    """A test that never asked for isolation keeps Hypothesis to itself, st.data() and all."""
    asking = {"ranks", "cuda_isolated", "sanitize", "gpu"}
    return is_given(item) and bool(plan.fixtures or asking & marks_of(item).keys())


def is_given(item: pytest.Item) -> bool:
    return hasattr(getattr(getattr(item, "obj", None), "hypothesis", None), "inner_test")
