import json
import os
import threading
import time

import pytest
from captures import FINISHED, STALLED, answer, made_up, raised, triage

from pytest_cudarepro._inprocess import names

LOST = raised("RuntimeError: [gloo] Connection closed by peer", at=10)
TIMED_OUT = raised(
    "RuntimeError: [gloo] Timed out waiting 1800000ms for recv operation to complete"
)
FAILED = {"at": 100, "status": 1}
HUNG = ["barrier barrier", "barrier", "barrier barrier"]


def stands(where):
    return {"is": "stack", "at": 99, "where": where, "frames": [], "is_idle": True}


def interrupted(quiet):
    return {**FAILED, "cut": {"at": 100, "quiet": quiet, "output": 1, "signal": "SIGINT"}}


def gone(**times):
    return {**FAILED, "gone": {f"{name[4:]}-0-made": at for name, at in times.items()}}


def died(rank, number):
    return f"failed (exitcode: -{number}) local_rank: {rank} (pid: 7) of binary: python\n"


CASES = {
    "stall": ({"notes": {1: stands("data.py:7")}}, ("hang", 1, None, "data.py:7")),
    "ctrl-c-in-a-pause": ({"state": interrupted(60)}, ("stopped", None, None, None)),
    "ctrl-c-at-work": ({"state": interrupted(0.1)}, ("stopped", None, None, None)),
    "a-lost-connection-before-a-stall": (
        {"output": "[rank0]: RuntimeError: [gloo] Connection closed by peer\n" + "step\n" * 300},
        ("hang", 1, None, None),
    ),
    "error-after-the-stall": (
        {"notes": {0: raised("ValueError: x", at=101)}},
        ("hang", 1, None, None),
    ),
    "error-before-a-stall": (
        {"notes": {0: raised("ValueError: x")}},
        ("exception", 0, None, "train.py:50"),
    ),
    "timeout": (
        {"notes": {0: TIMED_OUT, 2: LOST}, "state": FAILED},
        ("collective-timeout", 1, None, None),
    ),
    "left-early": (
        {"notes": {0: LOST, 1: FINISHED, 2: LOST}, "state": FAILED},
        ("peer-lost", 1, None, None),
    ),
    "echo-came-first": (
        {"notes": {0: LOST, 2: raised("KeyError: 1")}, "state": FAILED},
        ("exception", 2, None, "train.py:50"),
    ),
    "the-earlier-of-two": (
        {
            "notes": {0: raised("KeyError: 1"), 2: raised("OSError: 1", "io.py:3", 49)},
            "state": FAILED,
        },
        ("exception", 2, None, "io.py:3"),
    ),
    "vanished": ({"notes": {0: LOST}, "state": gone(rank1=9, rank2=11)}, ("crash", 1, None, None)),
    "ended-while-it-waited": (
        {"notes": {0: LOST}, "state": gone(rank2=11, rank1=12)},
        ("peer-lost", 1, None, None),
    ),
    "exited-unseen": (
        {
            "notes": {0: LOST, 1: {**FINISHED, "is_sure": False}},
            "state": FAILED,
            "output": died(1, 3).replace("-3", "3"),
        },
        ("crash", 1, None, None),
    ),
    "killed-for-memory": (
        {
            "notes": {0: LOST},
            "state": gone(rank1=9, rank2=9),
            "output": died(1, 9) + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.\n",
        },
        ("host-out-of-memory", 1, None, None),
    ),
    "a-swallowed-exit-code": (
        {"notes": {1: raised("KeyError: 1")}, "state": {"status": 0}},
        ("exception", 1, None, "train.py:50"),
    ),
    "a-handled-error-in-the-output": (
        {
            "notes": dict.fromkeys(range(3), FINISHED),
            "state": {"status": 0},
            "output": "[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n",
        },
        (None, None, None, None),
    ),
}


@pytest.mark.parametrize(("arguments", "expected"), CASES.values(), ids=CASES)
def test_the_cause(project, arguments, expected):
    made_up(project.folder / "run", HUNG, **arguments)
    assert answer(triage(project, "run")) == expected


@pytest.mark.parametrize(("number", "rank"), [(6, 0), (11, 1)], ids=["abort", "segfault"])
def test_only_the_abort_of_a_mismatch_is_blamed_on_the_minority(project, number, rank):
    texts = ["all_gather:9", "all_gather:8", "all_gather:8"]
    made_up(project.folder / "run", texts, state=gone(rank1=9), output=died(1, number))
    assert answer(triage(project, "run"))[:2] == ("crash", rank)


def test_ranks_that_are_all_stuck_at_one_line(project):
    made_up(project.folder / "run", ["barrier"] * 2, notes=dict.fromkeys((0, 1), stands("a.py:3")))
    assert project.cli("triage", "run").stdout.startswith("all ranks: hang in a.py:3\n")


def test_the_last_run_of_a_launcher_that_restarts(project):
    made_up(project.folder / "run", ["barrier"] * 3, notes={2: raised("KeyError: 1", at=1)})
    made_up(project.folder / "run", HUNG, began=5)
    assert answer(triage(project, "run"))[:2] == ("hang", 1)


def test_hosts_together_and_one_alone(project):
    made_up(project.folder / "a", {0: "barrier barrier", 1: "barrier barrier"}, size=4)
    made_up(project.folder / "b", {2: "barrier", 3: "barrier barrier"}, size=4)
    assert answer(triage(project, "a", "b"))[:2] == ("hang", 2)
    alone = triage(project, "a")
    assert (alone["rank"], alone["capture"]["missing_ranks"]) == (None, [2, 3])
    assert "nothing was recorded of ranks 2, 3" in project.cli("triage", "a").stdout


def as_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        lambda path: path.write_bytes(b"\x80\x04cos\nsystem\n" + b"[" * 100_000),
        lambda path: path.unlink(),
        as_pipe,
    ],
    ids=["cut", "garbage", "removed", "pipe"],
)
def test_a_damaged_file_is_named_and_blames_no_innocent_rank(project, damage):
    for number, name in enumerate(["0-0-made.calls", "0-0-made.notes", "job.json", "state.json"]):
        job = {"command": ["x" * 100]}
        folder = made_up(
            project.folder / f"run{number}", HUNG, state={**STALLED, "gone": {"x" * 100: 1}}
        )
        (folder / "job.json").write_text(json.dumps(job))
        damage(folder / name)
        report = triage(project, f"run{number}")
        assert report["capture"]["problems"], name
        assert report["rank"] == (None if name == "state.json" else 1), name


def test_a_newer_format_is_refused(project):
    (made_up(project.folder / "run", HUNG) / "job.json").write_text('{"format": 3}')
    result = project.cli("triage", "run")
    assert result.returncode == 2 and "upgrade pytest-cudarepro" in result.stderr


def test_a_pause_that_a_live_host_saved_last_is_no_hang_if_the_job_goes_on(project):
    host = made_up(project.folder / "run", ["barrier"] * 2, state={"at": time.time(), "quiet": 9})
    (host / "next").write_text(json.dumps({"at": time.time() + 1, "status": 0}))
    threading.Timer(1, os.replace, [host / "next", host / names.STATE]).start()
    assert triage(project, "run")["kind"] is None


@pytest.mark.parametrize(
    ("state", "kind", "status"),
    [({"at": 100, "quiet": 25}, None, 2), (interrupted(25), "stopped", 1)],
    ids=["unfinished", "interrupted"],
)
def test_a_job_that_is_only_quiet_has_not_hung(project, state, kind, status):
    made_up(project.folder / "run", HUNG, state=state)
    printed = project.cli("triage", "run").stdout
    assert "quiet for 25 s" in printed and "\n  ranks 0, 2 wait for rank 1\n" in printed
    assert "hang" not in printed.splitlines()[0]
    report = triage(project, "run")
    assert (report["kind"], report["rank"], report["capture"]["quiet_seconds"]) == (kind, None, 25)
    assert report["capture"]["waits"] == [{"ranks": [0, 2], "for": [1]}]
    refusal = project.cli("new", "--capture", "run")
    assert refusal.returncode == status and "only quiet" in refusal.stderr
    assert not (project.folder / "repros").exists()


def test_ranks_that_are_at_work_are_not_said_to_wait(project):
    made_up(project.folder / "run", HUNG, state=interrupted(0.1))
    assert "wait" not in project.cli("triage", "run").stdout


def test_calls_that_differ_in_their_reduction_are_shown_though_the_job_ended_well(project):
    notes = dict.fromkeys(range(2), FINISHED)
    made_up(
        project.folder / "run", ["all_reduce", "all_reduce/MAX"], notes=notes, state={"status": 0}
    )
    report = triage(project, "run")
    assert report["kind"] is None and " by MAX " in report["capture"]["difference"][1]
    assert "first difference:" in project.cli("triage", "run").stdout


@pytest.mark.parametrize(
    ("noted_code", "exit_code", "expected"),
    [(3, 3, ("crash", 1)), (0, 3, ("crash", 1)), (3, 0, (None, None)), (3, None, (None, None))],
    ids=["sys.exit", "raise SystemExit", "caught", "not known"],
)
def test_an_exit_code_that_the_launcher_has_swallowed(project, noted_code, exit_code, expected):
    notes = {0: FINISHED, 1: {**FINISHED, "is_sure": False, "code": noted_code}}
    host = made_up(project.folder / "run", ["barrier"] * 2, notes=notes, state={"status": 0})
    if exit_code is not None:
        (host / f"1-0-made{names.EXIT}").write_bytes(bytes([exit_code]))
    assert answer(triage(project, "run"))[:2] == expected


@pytest.mark.parametrize(
    ("ranks", "options", "reason"),
    [
        ({0: "", 1: ""}, {"size": 4}, "each has ranks 0, 1"),
        ({4: ""}, {"size": 8}, "4 ranks, and the other 8"),
        ({2: "", 3: ""}, {"size": 4, "began": 200, "state": {"at": 300, "status": 0}}, "one had ended"),
    ],
)  # fmt: skip
def test_the_folders_of_different_jobs_are_refused(project, ranks, options, reason):
    made_up(project.folder / "a", {0: "barrier", 1: ""}, size=4)
    made_up(project.folder / "b", ranks, **options)
    for command in (["triage", "a", "b"], ["new", "--capture", "a", "--capture", "b"]):
        result = project.cli(*command)
        assert result.returncode == 2 and "different jobs" in result.stderr
        assert reason in result.stderr


def test_such_hosts_in_one_folder_still_open(project):
    made_up(project.folder / "run", HUNG)
    made_up(project.folder / "run", HUNG, host=1)
    assert "may be of different jobs" in triage(project, "run")["capture"]["problems"][0]
