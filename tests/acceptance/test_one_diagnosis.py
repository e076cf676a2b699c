"""The same program gets the same kind, rank and line as a test, below one, and under `capture`."""

import ast
import re
import sys
from typing import NamedTuple

import pytest
from captures import capture, triage
from harness import ROOT

PROGRAMS_FILE = ROOT / "tests/support/faulty_programs.py"
SECONDS = 4


class Answer(NamedTuple):
    kind: str
    rank: int | None
    size: int = 3


PROGRAMS = {
    "sleeps_before_a_collective": Answer("hang", 1),
    "waits_through_a_waiter": Answer("hang", 2, size=4),
    "waits_through_two_groups": Answer("hang", 2),
    "holds_the_gil": Answer("hang", 2),
    "spins_with_a_receive_for_later": Answer("hang", 2),
    "sleeps_after_a_receive_from_any": Answer("hang", 2),
    "sleeps_after_a_peers_call_was_refused": Answer("hang", 2),
    "sleeps_before_a_new_group": Answer("hang", 1),
    "sleeps_in_a_module_of_the_project": Answer("hang", 1, size=2),
    "all_sleep": Answer("hang", 0, size=2),
    "two_sleep": Answer("hang", None),
    "waits_deeper_than_faulthandler_shows": Answer("hang", 1, size=2),
    "skips_a_collective_before_the_gradients": Answer("hang", 1),
    "calls_another_collective": Answer("hang", 2),
    "uses_another_group": Answer("hang", 0),
    "two_receive_from_each_other": Answer("hang", None, size=2),
    "gathers_another_size": Answer("crash", 1),
    "outlasts_the_groups_timeout": Answer("collective-timeout", 1, size=2),
    "raises": Answer("exception", 2),
    "raises_in_a_module_of_the_project": Answer("exception", 1),
    "raises_in_an_op": Answer("exception", 1),
    "raises_after_handling_an_error": Answer("exception", 0),
    "gives_a_collective_a_bad_argument": Answer("exception", 1),
    "fails_an_assertion": Answer("wrong-result", 2),
    "segfaults": Answer("crash", 1),
    "aborts": Answer("crash", 2),
    "exits": Answer("crash", 1),
    "is_killed": Answer("crash", 1),
}
QUICK = ("waits_through_a_waiter", "raises_in_a_module_of_the_project")
# A job's rank exits when it has finished, and gloo tells its peers. A test's rank waits for them.
LEFT_BY_A_PEER = {"finishes_early": Answer("hang", 1), "alone_calls_a_barrier": Answer("hang", 0)}
EVERY = PROGRAMS | LEFT_BY_A_PEER

TESTS = """
    import faulty_programs

    @pytest.mark.parametrize("name", [
        pytest.param(name, marks=pytest.mark.ranks(size, backend="gloo", timeout={seconds}))
        for name, size in {sizes}.items()
    ])
    def test_it(process_group, name):
        getattr(faulty_programs, name)()

    @pytest.mark.cuda_isolated(timeout={seconds})
    @pytest.mark.parametrize("name", {sizes})
    def test_parent(name, tmp_path):
        os.chdir(tmp_path)
        faulty_programs.launch(name, {sizes}[name])
"""


def marked_line(name):
    library = PROGRAMS_FILE.with_name("faulty_library.py").read_text().splitlines()
    for number, text in enumerate(library, 1):
        if text.endswith(f"# {name}"):
            return f"faulty_library.py:{number}"
    source = PROGRAMS_FILE.read_text()
    [function] = [node for node in ast.parse(source).body if getattr(node, "name", "") == name]
    for number in range(function.lineno, function.end_lineno + 1):
        if "# blamed" in source.splitlines()[number - 1]:
            return f"faulty_programs.py:{number}"
    return None


@pytest.fixture(scope="module")
def as_tests(request, new_project):
    """One pytest run of the selected programs."""
    items = [item for item in request.session.items if item.path == request.path]
    sizes = {item.callspec.id: EVERY[item.callspec.id].size for item in items}
    return new_project().write(TESTS.format(seconds=SECONDS, sizes=sizes)).run()


def as_a_test(run, name, function="test_it"):
    test = run[f"{function}[{name}]"]
    headline = re.search(rf"(?m)^(?:rank \d+: |all ranks: )?{test.kind}\b.*", test.text)[0]
    line = re.search(r" in (\S+\.py:\d+)", headline)
    return (test.kind, test.rank, line and line[1]), test.text


def as_a_job(project, name):
    job = [sys.executable, PROGRAMS_FILE, name, EVERY[name].size]
    printed = capture(project, "-o", "run", f"--stall={SECONDS}", "--", *job).stderr
    report = triage(project, "run")
    return (report["kind"], report["rank"], report["where"]), printed


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in PROGRAMS],
)
def test_the_same_answer(as_tests, project, name):
    expected = PROGRAMS[name].kind, PROGRAMS[name].rank, marked_line(name)
    as_children = as_a_test(as_tests, name, "test_parent")
    for answer, report in (as_a_test(as_tests, name), as_children, as_a_job(project, name)):
        assert answer == expected, report


@pytest.mark.slow
@pytest.mark.parametrize("name", LEFT_BY_A_PEER)
def test_the_same_rank_and_line_where_a_job_loses_its_peer(as_tests, project, name):
    rank, line = LEFT_BY_A_PEER[name].rank, marked_line(name)
    answer, report = as_a_test(as_tests, name)
    assert answer == ("hang", rank, line), report
    for answer, report in (as_a_test(as_tests, name, "test_parent"), as_a_job(project, name)):
        assert answer == ("peer-lost", rank, line), report
