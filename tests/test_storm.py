"""A seeded storm of faults. `pytest tests/test_storm.py --faults=1000` runs the whole of it."""

import json
import os
import random
import resource
import shutil
import signal
from pathlib import Path

from harness import ROOT, wait_until
from machines import EIGHT_H100, simulate

KINDS = {"signal": "crash", "exit": "crash", "hang": "hang", "exception": "exception"}
HARMLESS = ("flood", "grandchild")
SIGNALS = ("SIGSEGV", "SIGABRT", "SIGKILL", "SIGTERM", "SIGBUS", "SIGHUP", "SIGFPE")
FILE_SIZE_LIMIT = 8 * 10**6  # under the size of a flood
CONFTEST = """
def descriptors():
    targets = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return sum("socket:" in each or "pipe:" in each or ".temp" in each for each in targets)

def pytest_sessionstart(session):
    session.descriptors = descriptors()

@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if session.items:
        with open("leaked", "a") as file:
            print(descriptors() - session.descriptors, file=file)
"""


def pytest_generate_tests(metafunc):
    faults = metafunc.config.getoption("faults")
    size = min(50, -(-faults // 4))
    sizes = [min(size, faults - start) for start in range(0, faults, size)]
    metafunc.parametrize(("batch", "faults"), list(enumerate(sizes)))


def random_case(rng):
    ranks = rng.randint(1, 4)
    fault = rng.choices([*KINDS, *HARMLESS, "template"], [3, 3, 1, 3, 2, 2, 1])[0]
    # A hang on import takes the whole start-up timeout, twice.
    phase = rng.choices(
        ["import", "setup", "call", "teardown"], [0.2 if fault == "hang" else 1, 1, 1, 1]
    )[0]
    return {
        "ranks": ranks,
        "rank": rng.randrange(ranks),
        "fault": fault,
        "phase": phase,
        "reuse": rng.random() < 0.5,
        "signal": getattr(signal, rng.choice(SIGNALS)),
        "exit_code": rng.choice([0, 1, 3]),
    }


def test_storm(project, pytestconfig, batch, faults):
    rng = random.Random(f"{pytestconfig.getoption('storm_seed')} {batch}")
    plan = [random_case(rng) for _ in range(faults)]
    (project.folder / "plan.json").write_text(json.dumps(plan))
    shutil.copy(ROOT / "tests/support/storm_suite.py", project.folder / "test_suite.py")
    project.write(CONFTEST, "conftest.py")
    shared_memory = set(os.listdir("/dev/shm"))

    def limit_files():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if batch % 4 in (1, 2):
            resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_SIZE_LIMIT, FILE_SIZE_LIMIT))

    run = project.run(
        *("--gpus=2", f"-n{batch % 2 * 2}", "--tb=line", "-ocudarepro_startup_timeout=30"),
        f"-ocudarepro_fast_path={batch % 5 != 3}",
        env=simulate(project, EIGHT_H100),
        preexec_fn=limit_files,
    )

    wrong = []
    for number, case in enumerate(plan):
        test = run.tests.pop(f"test_it[fault{number}]")
        if case["fault"] in HARMLESS:
            right = test.outcome == "passed"
        else:
            blamed = case["fault"] == "template" or (test.kind, test.rank) == (
                KINDS[case["fault"]],
                case["rank"],
            )
            right = blamed and test.outcome in ("failed", "error")
        wrong += [] if right else [(case, test.outcome, test.text)]
    wrong += [(name, test.text) for name, test in run.tests.items() if test.outcome != "passed"]
    assert not wrong, "\n".join(map(str, wrong))
    assert len(run.tests) == 2 * faults + 2
    assert set(project.lines("leaked")) == {"0"}
    assert os.listdir(project.locks) == ["mutex"]
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory, 10)
    for folder in Path(project.folder).glob(".temp*"):
        shutil.rmtree(folder)
