"""The suite that the storm runs: each fault of plan.json, between healthy tests."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

PLAN = json.loads(Path("plan.json").read_text())


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def children_of(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def own_template():
    """Just below the guardian, whose command line its forks share."""
    line = [os.getpid()]
    while b"guard_template" in Path(f"/proc/{parent_of(line[-1])}/cmdline").read_bytes():
        line.append(parent_of(line[-1]))
    return line[-2]


def inject(case):
    match case["fault"]:
        case "signal":
            os.kill(os.getpid(), case["signal"])
            time.sleep(600)
        case "exit":
            os._exit(case["exit_code"])
        case "hang":
            time.sleep(600)
        case "exception":
            raise RuntimeError("injected")
        case "flood":
            for _ in range(90):
                os.write(1, b"\xff flood \x00" * 10_000)
        case "grandchild":
            subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
        case "template":
            os.kill(own_template(), signal.SIGKILL)
            time.sleep(600)


def inject_if_due(case, phase):
    if case and (case["phase"], str(case["rank"])) == (phase, os.environ["RANK"]):
        inject(case)


# NCCL_ variables are read late, so each of these cases needs no template of its own.
if "NCCL_STORM_CASE" in os.environ:
    inject(PLAN[int(os.environ["NCCL_STORM_CASE"])])


@pytest.fixture
def around(process_group, case):
    inject_if_due(case, "setup")
    yield
    inject_if_due(case, "teardown")


def cases():
    for number, case in enumerate(PLAN):
        usual = {"backend": "gloo", "reuse": case["reuse"], "timeout": 120}
        faulty = usual | ({"timeout": 4} if case["fault"] == "hang" else {})
        if case["phase"] == "import":
            faulty["rank_env"] = {case["rank"]: {"NCCL_STORM_CASE": str(number)}}
        for name, value, settings in [
            ("before", None, usual),
            ("fault", case, faulty),
            ("after", None, usual),
        ]:
            marks = pytest.mark.ranks(case["ranks"], **settings)
            yield pytest.param(value, marks=marks, id=f"{name}{number}")


@pytest.mark.cuda_isolated
def test_a_template_is_started():
    assert own_template()


def test_idle_templates_are_killed():
    for guardian in children_of(os.getpid()):
        for template in children_of(guardian):
            os.kill(template, signal.SIGKILL)
            while os.path.exists(f"/proc/{template}"):
                time.sleep(0.01)


@pytest.mark.parametrize("case", list(cases()))
def test_it(process_group, around, case):
    inject_if_due(case, "call")
    total = torch.ones(1).share_memory_()
    dist.all_reduce(total)
    assert total == process_group.world_size
