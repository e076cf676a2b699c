"""Generated modules give the outcomes, and end in the way, that they do under `torchrun -m pytest`.

`pytest tests/acceptance/test_against_torchrun.py -m slow --modules=300 -n 2` runs the whole comparison.
"""

import json
import subprocess
import sys

import leftovers
import pytest
import random_modules
from harness import TWO_HASH_SEEDS

pytestmark = pytest.mark.slow

BATCH = 15
GRAVEST_FIRST = ("failed", "xfailed", "skipped", "passed")
WAYS = {
    "fast path": ([], {}),
    "plain path": (["-ocudarepro_fast_path=false"], {}),
    "reuse": ([], {"REUSE": "1"}),
}


def pytest_generate_tests(metafunc):
    modules = metafunc.config.getoption("modules")
    sizes = [min(BATCH, modules - start) for start in range(0, modules, BATCH)]
    metafunc.parametrize(("number", "size"), list(enumerate(sizes)))


def gravest(outcomes):
    return min(outcomes, key=GRAVEST_FIRST.index)


def take_notes(project, modules):
    """What each rank did at its end. After a death, how far the other ranks come is chance."""
    fatal = {module.name for module in modules if module.is_fatal}
    notes = leftovers.take_notes(project.folder)
    return {subject: texts for subject, texts in notes.items() if subject.split()[0] not in fatal}


def under_torchrun(project, ranks, modules, variables):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("-m", "pytest", "-punder_torchrun", "-pno:cacheprovider"),
        *(f"{module.name}.py" for module in modules),
    ]
    env = project.environ(
        GLOO_SOCKET_IFNAME="lo",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        PYTEST_PLUGINS=None,
        **TWO_HASH_SEEDS,
        **variables,
    )
    job = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, timeout=600)
    assert bool(job.returncode) == modules[0].is_fatal, (job.stdout + job.stderr).decode()
    reports = {}
    for path in project.folder.glob("torchrun-*.jsonl"):
        for nodeid, outcome in map(json.loads, path.read_text().splitlines()):
            reports.setdefault(nodeid, []).append(outcome)
        path.unlink()
    if job.returncode:
        reports[f"{modules[0].name}.py::{modules[0].tests[-1]}"] = ["failed"]
    return {nodeid: gravest(outcomes) for nodeid, outcomes in reports.items()}


def in_our_ranks(project, options, env):
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_cudarepro.plugin"}
    run = project.run("--tb=short", *options, env={**alone, **TWO_HASH_SEEDS, **env})
    reports = {}
    for report in map(json.loads, project.lines("outcomes.jsonl")):
        is_xfail = report["outcome"] == "skipped" and report["xfail"] is not None
        outcome = "xfailed" if is_xfail else report["outcome"]
        reports.setdefault(report["nodeid"], []).append(outcome)
    return {nodeid: gravest(outcomes) for nodeid, outcomes in reports.items()}, run


def test_same_outcomes(project, pytestconfig, number, size):
    ranks, modules = random_modules.batch(f"{pytestconfig.getoption('storm_seed')} {number}", size)
    for module in modules:
        project.write(module.source, f"{module.name}.py", prelude="")
    variables = leftovers.prepare(project.folder)
    jobs = [[m for m in modules if not m.is_fatal], *([m] for m in modules if m.is_fatal)]
    expected = {}
    for job in filter(None, jobs):
        expected |= under_torchrun(project, ranks, job, variables)
    assert len(expected) == sum(len(module.tests) for module in modules)
    expected_notes = take_notes(project, modules)

    for way, (options, env) in WAYS.items():
        outcomes, run = in_our_ranks(project, options, variables | env)
        assert outcomes == expected, f"{way}:\n{run}"
        assert take_notes(project, modules) == expected_notes, way
        assert "imports them anew" not in run.output
