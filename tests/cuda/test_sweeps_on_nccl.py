"""The project's own sweeps, on torch's host code for NCCL."""

import pytest
from harness import ROOT, torch_is


@pytest.mark.skipif(not torch_is(">=2.13,<2.15"), reason="the sweeps know torch 2.13 and 2.14")
def test_a_sample_is_green(project):
    options = "--hypothesis-profile=sample", "-ocudarepro_shrink_timeout=0.01"
    run = project.run(ROOT / "sweeps", "-mnccl", *options)
    assert run.status == 0, run
    calls = [report for report in run.reports if report["when"] == "call"]
    passed = [report["nodeid"] for report in calls if report["outcome"] == "passed"]
    for file in ("test_collectives.py", "test_expressions.py", "test_table_of_ops.py"):
        assert any(file in nodeid for nodeid in passed), run
