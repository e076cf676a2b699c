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

waits = Draft(
    marker=Marker("ranks", (2,), {"backend": "gloo", "timeout": 2}),
    fixture="process_group",
    imports=frozenset(["import torch", "import torch.distributed as dist"]),
    body=(
        "if process_group.rank == 0:",
        "    dist.barrier()",
        "else:",
        "    dist.recv(torch.ones(1), 0, tag=7)",
    ),
    calls=(1, 3),
    shrunk="both",
)
drafts = [
    replace(waits, body=("pass",), calls=(0,), shrunk="nothing"),
    replace(waits, body=("assert False",), calls=(0,), shrunk="assertion"),
    replace(waits, calls=(0, 1), shrunk="one"),
    waits,
]
bug = ReplayedBug(url="a-hang", kind=Kind.HANG, match=None, symptom="It hangs.", original="both")
said = []
result = DraftTester(bug, lambda tester: any(map(tester.attempt, drafts)), 600, said.append).run()
print(*said, f"{result.draft.shrunk} in {result.runs} runs", sep="\\n")
"""


@pytest.mark.slow
def test_a_hang_is_alike_only_with_a_rank_at_each_of_its_calls(project):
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
        "trial 3: one: fails at another line",
        "trial 4: both: fails alike",
        "confirming: both",
        "both in 2 runs",
    ], finished
