"""Generated classes do under `--adopt-ranks` what they do under PyTorch's own harness.

`pytest tests/acceptance/test_against_the_harness.py -m slow --classes=100 -n 2` runs the whole comparison.
"""

import leftovers
import pytest
import random_classes
from harness import TWO_HASH_SEEDS, torch_is

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch_is(">=2.13"), reason="the classes are for the harness of 2.13"),
]

BATCH = 25


def pytest_generate_tests(metafunc):
    classes = metafunc.config.getoption("classes")
    sizes = [min(BATCH, classes - start) for start in range(0, classes, BATCH)]
    metafunc.parametrize(("number", "size"), list(enumerate(sizes)))


def outcomes_of(run):
    """A fault at a process's end may be reported in any phase, so an error counts as a failure."""
    outcomes = {}
    for report in run.reports:
        if report["outcome"] == "failed":
            outcomes[report["nodeid"]] = "failed"
        elif outcomes.get(report["nodeid"], "passed") == "passed":
            outcomes[report["nodeid"]] = report["outcome"] if report["xfail"] is None else "xfailed"
    return outcomes


def run_classes(project, variables, *options):
    env = {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_cudarepro.plugin",
        **TWO_HASH_SEEDS,
        **variables,
    }
    run = project.finish(project.start("--tb=short", *options, env=env), seconds=1800)
    return run, leftovers.take_notes(project.folder)


def comparable(notes, outcomes):
    """After a failure the other ranks are stopped, so how far their end has come is chance."""
    failed = {
        nodeid.partition(".py")[0]
        for nodeid, outcome in outcomes.items()
        if outcome in ("failed", "xfailed")
    }
    kept = {}
    for subject, texts in notes.items():
        module, _rank, occasion, *_ = subject.split()
        if module not in failed or occasion != "end":
            kept[subject] = texts
    return kept


def differences(expected, found):
    return [
        f"{key}: {expected.get(key)} under the harness, {found.get(key)} when adopted"
        for key in sorted(expected.keys() | found.keys())
        if expected.get(key) != found.get(key)
    ]


def test_same_outcomes_and_notes(project, pytestconfig, number, size):
    classes = random_classes.batch(f"{pytestconfig.getoption('storm_seed')} {number}", size)
    for generated in classes:
        project.write(generated.source, f"{generated.name}.py", prelude="")
    project.write(random_classes.INI, "pytest.ini")
    project.write(random_classes.LIBRARY, "library.py", prelude="")
    project.write(random_classes.CONFTEST, "conftest.py", prelude="")
    variables = leftovers.prepare(project.folder)

    reference, expected_notes = run_classes(project, variables | {"PYTEST_PLUGINS": None})
    expected = outcomes_of(reference)
    assert len(expected) == sum(len(generated.tests) for generated in classes), reference
    assert expected_notes.pop("spawned", None), reference

    adopted, notes = run_classes(project, variables, "--adopt-ranks")
    assert "spawned" not in notes, f"{notes['spawned']} were left to their harness:\n{adopted}"
    found = differences(expected, outcomes_of(adopted))
    found += differences(comparable(expected_notes, expected), comparable(notes, expected))
    assert not found, "\n".join([adopted.output, f"In {project.folder}:", *found])
