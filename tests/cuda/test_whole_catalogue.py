"""The commands that are meant for a GPU machine end as the stand-in's table says."""

from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from harness import ROOT, Outcome, thorough, torch_is
from pretend_catalogue import PASSES, TABLE, InHostCode, Lacks, row_of

from pytest_cudarepro._catalogue import source
from pytest_cudarepro._hardware.versions import holds

PLANS = {
    f"{file.path.relative_to(ROOT)}::{name}": plan
    for file in source.read_folder(ROOT / "repros")[0]
    for name, plan in file.tests.items()
}

OTHERS = ("cuda", "nccl", "driver", "linux")


def is_installed(name, specifier):
    if name == "torch":
        return torch_is(specifier)
    return find_spec(name) is not None and holds(version(name), specifier)


def run_catalogue(project, gpus, *options):
    """Each test's outcome, by its id without parameters."""
    unshrunk = "-ocudarepro_shrink_timeout=0.001"  # a verdict does not depend on it
    options = *options, unshrunk, "-pno:cacheprovider"
    run = project.run(ROOT / "repros", *options, env={"PRETEND_GPUS": gpus})
    assert run.status == 0, run
    tests = {}
    for report in run.reports:
        tests.setdefault(report["nodeid"], Outcome()).add(report)
    return [(nodeid.partition("[")[0], test) for nodeid, test in tests.items()]


def check_against_the_table(nodeid, test):
    row, plan = row_of(nodeid), PLANS[nodeid]
    if isinstance(row, Lacks):
        assert test.outcome == "skipped" and f"the stand-in lacks {row.what}" in test.text, nodeid
    elif not all(is_installed(name, bound) for name, bound in plan.versions if name not in OTHERS):
        assert test.outcome == "skipped", nodeid
    elif plan.control:
        assert test.outcome == "passed", nodeid
    elif isinstance(row, InHostCode):
        is_mended = is_installed(row.project, f">={row.mended_in}")
        assert test.verdict == ("fixed" if is_mended else "reproduced"), nodeid
    elif row == PASSES:
        assert test.verdict in ("fixed", "not-reproduced"), nodeid
    else:
        assert test.verdict == row, nodeid


def test_the_table_has_a_row_for_each_gpu_repro_and_no_other():
    repros = [nodeid for nodeid, plan in PLANS.items() if plan.gpu and plan.bug]
    assert all(map(row_of, repros))
    assert len(TABLE) == len({nodeid.partition("::")[0] for nodeid in repros})


@pytest.mark.slow
def test_the_nccl_bugs(project):
    """For `tox -e faulty-torch28`. In `tox -e cuda`, the next test checks the same rows."""
    tests = run_catalogue(project, 2, "-m", "nccl")
    assert {nodeid for nodeid, _ in tests} == {n for n in PLANS if PLANS[n].backend == "nccl"}
    for nodeid, test in tests:
        check_against_the_table(nodeid, test)
    verdicts = Counter(test.verdict for _, test in tests)
    assert verdicts["reproduced"] + verdicts["demonstrated"] >= 3


@pytest.mark.slow
def test_the_races_give_the_same_verdict_each_time(project):
    """For `tox -e races-faulty` and `races`, which have DeepSpeed and TRL."""
    tests = run_catalogue(project, 2, "-m", "sanitize and gpu", "--repro-repeat=3")
    assert len(tests) == 22
    for nodeid, test in tests:
        check_against_the_table(nodeid, test)
        assert test.properties.get("cudarepro_rate") in ("0/3", "3/3", None), nodeid


@pytest.mark.parametrize("workers", [2, thorough(8)])
def test_on_eight_gpus(project, workers):
    tests = run_catalogue(project, 8, "--gpus=8", f"-n{workers}", "-m", "gpu")
    assert {nodeid for nodeid, _ in tests} == {nodeid for nodeid in PLANS if PLANS[nodeid].gpu}
    for nodeid, test in tests:
        check_against_the_table(nodeid, test)
