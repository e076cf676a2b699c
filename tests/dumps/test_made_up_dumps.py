import gzip
import pickle

import pytest
from captures import triage
from dumps import as_json, pickled, write
from logs import ILLEGAL, timeouts

DONE, WAITS = "all_reduce all_reduce", "all_reduce all_reduce all_reduce?"
SKIPPED = [WAITS, DONE, WAITS]
MANY = "all_reduce " * 300
CASES = {
    "a rank lacks the call": (SKIPPED, {}, "hang", 1),
    "on gloo": (SKIPPED, {"backend": "gloo"}, "hang", 1),
    "gloo's calls have timed out": ([f"{DONE} barrier", DONE, f"{DONE} barrier"], {"backend": "gloo"}, "hang", 1),
    "two ranks lack it": ([WAITS, DONE, DONE, WAITS], {}, "hang", None),
    "another size": (["all_reduce:4?", "all_reduce:4?", "all_reduce:5?"], {}, "hang", 2),
    "another size, long before the last call": ([f"all_reduce:{n}? " + "barrier? " * 99 for n in (5, 4, 4)], {}, "hang", 0),
    "another collective": (["all_reduce?", "broadcast?", "all_reduce?"], {}, "hang", 1),
    "through two groups": (["barrier@a=0,1?", "barrier@b=1,2?", ""], {}, "hang", 2),
    "all have made the call": ([WAITS] * 3, {}, "hang", None),
    "a dump is missing": ([WAITS, None, WAITS], {}, "hang", None),
    "the only dump is of a rank that waits": ([WAITS], {"backend": "gloo"}, "hang", None),
    "a dump is older than the others": ([f"{DONE} {WAITS}", DONE, f"{DONE} {WAITS}"], {}, "hang", None),
    "a ring has forgotten a group": ([f"{MANY} barrier@a=0,1 barrier?", f"barrier@a=0,1 {MANY} barrier?", MANY], {"first": 5}, "hang", 2),
    "a pipeline": (["send>1", "recv>0 send>2 recv>0?", "recv>1 recv>1?"], {}, "hang", 0),
    "a pipeline whose rings have lost their start": (["send>1 " * 9, "recv>0 send>2 " * 9 + "recv>0?", "recv>1 " * 9 + "recv>1?"], {"first": 3}, "hang", 0),
    "nothing is unfinished": ([DONE] * 3, {}, None, None),
    "a healthy job, dumped at different times": ([DONE, f"{DONE} {DONE}"], {}, None, None),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_kind_and_rank(project, case):
    ranks, options, *expected = CASES[case]
    write(project.folder / "dumps", ranks, **options)
    report = triage(project, "dumps")
    assert [report["kind"], report["rank"]] == expected


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("nccl_trace_rank_{}", pickled),
        ("rank{}_pid77.pkl", lambda dump: pickle.dumps(dump, protocol=5)),
        ("node7/fr-{} (1).pickle", pickled),
        ("rank_{}/trace.dump", pickled),
        ("trace_{}.gz", lambda dump: gzip.compress(pickled(dump))),
        ("trace_{}.json", as_json),
        ("trace_{}.JSON", lambda dump: as_json(dump).decode().replace("{", "{\r\n").encode("utf-16")),
    ],
)  # fmt: skip
def test_every_form_of_file_gives_the_same_report(project, name, form):
    write(project.folder / "plain", SKIPPED)
    write(project.folder / "other", SKIPPED, name=name, form=form)
    files = [path for path in (project.folder / "other").rglob("*") if path.is_file()]
    expected = triage(project, "plain")["capture"]
    assert triage(project, "other")["capture"] == triage(project, *files)["capture"] == expected


def test_the_report_and_the_page(project):
    write(project.folder / "dumps", SKIPPED)
    text = project.cli("triage", "dumps", "--html=page.html").stdout
    assert text.startswith("rank 1: hang\n")
    assert "ranks 0, 2 wait in all_reduce #3; rank 1 never called it" in text
    assert "the last call of rank 1 was all_reduce #2 of float32[1] at train.py:2" in text
    page = (project.folder / "page.html").read_text()
    assert '<tr class="blamed"><th>rank 1' in page and "<b>no call</b>" in page


def test_a_missing_dump_is_asked_for(project):
    write(project.folder / "dumps", [WAITS, WAITS], size=3)
    report = triage(project, "dumps")
    assert report["capture"]["missing_ranks"] == [2] and "of rank 2" in report["next"]


def test_dumps_without_calls_say_how_to_turn_the_recorder_on(project):
    write(project.folder / "dumps", ["", ""])
    result = project.cli("triage", "dumps")
    assert result.returncode == 1 and "TORCH_FR_BUFFER_SIZE" in result.stdout


@pytest.mark.parametrize(
    ("log", "ranks", "expected"),
    [
        (timeouts(0), SKIPPED, ("collective-timeout", 1)),
        (f"world_size=3\n{timeouts(0, 2)}", [WAITS, None, WAITS], ("collective-timeout", 1)),
        (f"[rank2]: {ILLEGAL}", SKIPPED, ("illegal-memory-access", 2)),
        ("*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", SKIPPED, ("hang", 1)),
    ],
)  # fmt: skip
def test_logs_beside_the_dumps(project, log, ranks, expected):
    write(project.folder / "run", ranks)
    (project.folder / "run/job.log").write_text(log)
    report = triage(project, "run")
    assert (report["kind"], report["rank"]) == expected
