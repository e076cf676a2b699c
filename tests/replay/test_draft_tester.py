import subprocess
import sys

import pytest

# In a process of its own, as the tester runs a pytest session.
PROGRAM = """
from dataclasses import replace
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._replay.draft import Draft, ReplayedBug
from pytest_cudarepro._replay.trials import DraftTester
from pytest_cudarepro._writing.repro_file import Marker

divides = Draft(
    marker=Marker("cuda_isolated"),
    fixture="",
    imports=frozenset(),
    body=("divisor = 0", "1 / divisor"),
    calls=(1,),
    shrunk="division",
)
drafts = [
    replace(divides, body=("pass",), calls=(0,), shrunk="nothing"),
    replace(divides, body=("assert False",), calls=(0,), shrunk="assertion"),
    replace(divides, calls=(0,), shrunk="divisor"),
    divides,
]
bug = ReplayedBug(url="zero", kind=Kind.EXCEPTION, match=None, symptom="It fails.", original="1/0")
said = []
result = DraftTester(bug, lambda tester: any(map(tester.attempt, drafts)), 600, said.append).run()
print(*said, f"{result.draft.shrunk} in {result.runs} runs", sep="\\n")
"""


@pytest.mark.slow
def test_a_failure_is_alike_only_with_its_kind_and_at_its_call(project):
    finished = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=project.folder,
        env=project.environ(),
        capture_output=True,
        text=True,
    )
    assert [line.partition(" (")[0] for line in finished.stdout.splitlines()] == [
        "trial 1: nothing: passes",
        "trial 2: assertion: fails in another way",
        "trial 3: divisor: fails at another line",
        "trial 4: division: fails alike",
        "confirming: division",
        "division in 5 runs",
    ], finished
