import re
from dataclasses import replace
from pathlib import Path

import pytest
from captures import calls

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._util.privacy import secrets_in
from pytest_cudarepro._writing.command_code import command_code
from pytest_cudarepro._writing.job_repro import FailedJob, job_repro, name_of_job
from pytest_cudarepro._writing.match_pattern import match_of_a_job

CRASH = Failure(Kind.CRASH, None, process="serve.py (pid 250)", signal="SIGSEGV", location="a.py:3")
JOB = FailedJob(
    command=["python", "serve.py", "--key", "<hidden>"],
    failure=CRASH,
    match="SIGSEGV",
    variables={"NCCL_ALGO": "Ring"},
    gpus=2,
    seconds=5,
    stall=None,
)


def source(job):
    code = command_code(job.command, folder=Path("/p"), test_file=Path("/p/repros/local/test_a.py"))
    return job_repro(job, code, url="BUG-7").render()


def test_the_layout():
    expected = '''"""The job serve.py fails: crash (SIGSEGV) in a.py:3.

Cause (a hypothesis): the failure begins in serve.py.
"""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.cuda_isolated(timeout=300, env={"NCCL_ALGO": "Ring"}),
    pytest.mark.gpu(2),
    pytest.mark.skipif("JOB_KEY" not in os.environ, reason="needs JOB_KEY, the value of --key"),
]


@pytest.mark.repro("BUG-7", expect="crash", match="SIGSEGV", cause="hypothesis")
def test_job(job):
    command = ["python", "serve.py", "--key", os.environ["JOB_KEY"]]
    job.run(command, cwd=ROOT)
'''
    assert source(JOB) == expected


def test_a_long_command_has_a_line_for_each_word():
    text = source(replace(JOB, command=["job", *["--a-long-option"] * 9]))
    assert text.count('\n        "--a-long-option",') == 9


@pytest.mark.parametrize(("seconds", "stall", "timeout"), [(20, 15, 300), (700, 600, 2700)])
def test_the_timeout_leaves_room_for_the_stall(seconds, stall, timeout):
    text = source(replace(JOB, seconds=seconds, stall=stall))
    assert f"(timeout={timeout}," in text and f"stall={stall})" in text


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("torchrun --nproc-per-node 2 examples/Train-PPO.py b.py", "train_ppo_job"),
        ("python -m torch.distributed.run -m my.train", "my_train_job"),
        ("bash <hidden>/launch.sh", "launch_job"),
        ("python ray_job.py", "ray_job"),
        ("python job.py", "job"),
        ("./build/all_reduce_perf -m <hidden>", "all_reduce_perf_job"),
    ],
)
def test_the_name(command, name):
    assert name_of_job(command.split()) == name


[ALL_REDUCE] = calls("all_reduce", 2)


@pytest.mark.parametrize(
    ("failure", "match"),
    [
        (Failure(Kind.HANG, 1, location="a.py:8"), r"in a\.py:\d+"),
        (
            Failure(Kind.HANG, 1, location="a.py:8", call=ALL_REDUCE, called="all_reduce"),
            r"in a\.py:\d+, which called all_reduce",
        ),
        (Failure(Kind.HANG, 1, location="a.py:8", called="aten.mm"), r"in a\.py:\d+"),
        (Failure(Kind.HANG, None), None),
        (CRASH, "SIGSEGV"),
        (Failure(Kind.CRASH, None, exit_code=3), r"exit code 3\b"),
        (
            Failure(Kind.EXCEPTION, 0, message="OSError: worker 250 lost port 29500 at 10.0.0.5:80"),
            r"worker \d+ lost port \d+ at",
        ),
        (Failure(Kind.EXCEPTION, 0, location="a.py:8", message="OSError: 0x7f3a"), r"in a\.py:\d+"),
    ],
)  # fmt: skip
def test_the_match_holds_no_line_and_no_number_of_one_run(failure, match):
    assert match_of_a_job(failure, secrets_in({})) == match
    assert match is None or re.search(match, failure.summary)
