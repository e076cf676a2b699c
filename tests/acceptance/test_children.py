"""An isolated test is blamed on the process below it that has caused its failure."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from harness import ROOT, marked_line

pytestmark = pytest.mark.slow
SUPPORT = ROOT / "tests/support"
SOURCES = {"test_it.py": "child_cases.py", "faulty_server.py": "faulty_server.py"}


class Answer(NamedTuple):
    kind: str
    rank: int | None = None
    process: str | None = None


SERVER = "faulty_server.py (pid N)"
OWN_EXCEPTION = Answer("exception", 0)
ANSWERS = {
    "spawned_assert": Answer("wrong-result", 1),
    "spawned_segfault": Answer("crash", 1),
    "forked_hang": Answer("hang", 1),
    "exit_code": Answer("exception", process="fails (pid N)"),
    "pool": Answer("exception", process="_process_worker (pid N)"),
    "queue": Answer("exception", process="fails (pid N)"),
    "test_is_rank_zero": Answer("exception", 1),
    "loader_raises": Answer("exception", process="a loader worker (pid N) of the test"),
    "loader_segfaults": Answer("crash", process="a loader worker (pid N) of the test"),
    "loader_hangs": Answer("hang", process="a loader worker (pid N) of the test"),
    "loader_of_a_rank": Answer("hang", 1, "a loader worker (pid N) of rank 1"),
    "server_segfaults": Answer("crash", process=SERVER),
    "server_prints_and_exits": Answer("illegal-memory-access", process=SERVER),
    "server_hangs": Answer("hang", process=SERVER),
    "program_with_its_output_in_a_pipe": Answer("out-of-memory", process="sh -c (pid N)"),
    "program_hangs": Answer("hang", process="sleep (pid N)"),
    "inline_program_hangs": Answer("hang", process=f"{Path(sys.executable).name} -c (pid N)"),
    "own_failure_beside_a_childs": Answer("wrong-result", 0),
    "own_hang_beside_children": Answer("hang", 0),
    "own_check_of_a_failed_commands_output": Answer("wrong-result", 0),
    "own_refused_connection_before_a_childs_error": OWN_EXCEPTION,
    "own_deadlock_beside_a_busy_child": Answer("hang", 0),
    "a_shell_that_has_got_over_a_probe": Answer("crash", process="sh -c (pid N)"),
    "no_peer_comes": Answer("hang", process="waits_for_its_peer (pid N)"),
    "the_second_of_two_commands": Answer("crash", process="false (pid N)"),
    "a_server_that_the_test_has_killed": OWN_EXCEPTION,
    "a_thousand_processes": OWN_EXCEPTION,
    "ranks_in_two_worlds": Answer("hang", 2),
    "job_raises": Answer("exception", process=SERVER),
    "job_exits": Answer("crash", process="sh -c (pid N)"),
    "job_is_a_string": OWN_EXCEPTION,
    "job_does_not_exist": OWN_EXCEPTION,
    "job_never_makes_a_group": Answer("hang", process=SERVER),
    "started_server_fails_unnoticed": Answer("exception", process=SERVER),
}
WORDS = {
    "inline_program_hangs": 'File "<string>", line 2',
    "spawned_assert": "then the test: exception in test_it.py:\\d+: ProcessRaisedException",
    "forked_hang": "(?s)rank 0 waits in all_reduce #1.*stack of rank 1.*stack of rank 0",
    "own_failure_beside_a_childs": r"also false \(pid \d+\): crash \(exit code 1\)",
    "a_thousand_processes": "OSError: the end",
    "ranks_in_two_worlds": r"group weights \[0, 2\]: rank 0 waits in broadcast #1; rank 2 never",
    "job_is_a_string": "expected a list of arguments, and got a str",
    "job_does_not_exist": "no-such-launcher is not a program that can run",
}


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    for name, source in SOURCES.items():
        project.write((SUPPORT / source).read_text(), name, "")
    return project.run("--cuda-isolate")


@pytest.mark.parametrize("case", ANSWERS)
def test_the_kind_the_process_and_the_line(run, case):
    test = run[f"test_{case}"]
    process = test.properties.get("cudarepro_process")
    assert test.outcome == "failed", test.text
    assert (test.kind, test.rank, process and re.sub(r"pid \d+", "pid N", process)) == ANSWERS[case]
    who = re.escape(process or f"rank {test.rank}")
    line = marked_line(case, *(run.folder / name for name in SOURCES))
    assert re.search(rf"(?m)^{who}: {test.kind}\b.* in {line}\b", test.text), test.text
    assert re.search(WORDS.get(case, ""), test.text), test.text


def test_a_ranks_abrupt_exit_fails_a_job_that_ends_well(run):
    test = run["test_a_shell_swallows_a_ranks_code"]
    assert (test.kind, test.rank) == ("crash", 0) and "exit code 3" in test.text, test.text


def test_all_others_pass(run):
    passed = {name for name, outcome in run.outcomes.items() if outcome == "passed"}
    assert passed == {
        "test_passes_although_children_fail",
        "test_passes_whatever_it_patches_or_pickles",
        "test_job_prints",
        "test_job_prints_an_error_and_goes_on",
        "test_job_hides_a_commands_secret",
        "test_started_servers_are_ended",
    }


def test_a_test_that_starts_pytest_again_for_its_other_rank(project):
    """Lightning's launcher does so. The second pytest must not isolate the test once more."""
    source = """
        def test_it():
            if "AS_RANK_ONE" in os.environ:
                raise KeyError("labels")
            again = [sys.executable, "-m", "pytest", *sys.argv[1:]]
            env = {**os.environ, "AS_RANK_ONE": "1", "OUTCOMES_FILE": os.devnull}
            subprocess.run(again, env=env, check=True)
    """
    project.write(source)
    command = [word for word in project.command("--cuda-isolate") if "--basetemp" not in word]
    project.command = lambda *_, **__: command  # the second pytest would empty that folder
    test = project.run()["test_it"]
    assert (test.kind, test.rank) == ("exception", None), test.text
    assert re.search(r"pytest \(pid \d+\): exception in test_it.py:9\n  KeyError", test.text)
