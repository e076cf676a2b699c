"""The project's own sweeps are green, and find the catalogue's bugs when they may meet them."""

import re

import pytest
from harness import ROOT, thorough, torch_is

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch_is(">=2.13,<2.15"), reason="the sweeps know torch 2.13 and 2.14"),
]

UNSHRUNK = "-ocudarepro_shrink_timeout=0.01"
EXPRESSIONS = "dtensor/test_expressions.py"
COLLECTIVES = "collectives/test_collectives.py"
QUICK = {
    "unreported_dtensor_loss_gradient": (EXPRESSIONS, "mse_loss_on_2", "WrongGradient"),
    "unreported_dtensor_loss_uneven_shards": (EXPRESSIONS, "mse_loss_on_2", "WrongOutput"),
    "165711_functional_permute_matrix": (COLLECTIVES, "functional_permute_on_2", "Split sizes"),
}
"""For a bug of the catalogue: the sweep that finds it, and words of that failure."""
THE_REST = {
    "unreported_dtensor_empty_dim_list": (EXPRESSIONS, "amax_on_2", "WrongGradient"),
    "unreported_dtensor_inplace_view_shape": (EXPRESSIONS, "vector_times_matrix_on_2", "WrongShape"),
    "unreported_dtensor_view_dtype_partial": (EXPRESSIONS, "view_as_dtype_on_2", "WrongOutput"),
    "unreported_dtensor_threshold_partial_max": (EXPRESSIONS, "threshold_on_2", "WrongOutput"),
    "unreported_dtensor_max_empty_shard": (EXPRESSIONS, "max_on_2", "Expected reduction dim"),
    "186129_dtensor_convolution_sharded_weight": (EXPRESSIONS, "convolution_on_2", "Wrong"),
    "166638_dtensor_partial_item": (EXPRESSIONS, "item_on_2", "WrongOutput"),
    "139735_dtensor_write_through_slice": (EXPRESSIONS, "write_through_view_on_2", "WrongOutput"),
    "184825_dtensor_group_norm_backward": (EXPRESSIONS, "group_norm_on_2", "dY.numel()"),
    "unreported_autograd_all_reduce_max": (COLLECTIVES, "autograd_all_reduce_on_2", "WrongGradient"),
    "unreported_autograd_subgroup_ranks": (COLLECTIVES, "autograd_all_gather_on_2", "not part of"),
    "152127_functional_broadcast_gradient": (COLLECTIVES, "functional_broadcast_on_2", "WrongGradient"),
    "179633_reduce_scatter_complex_product": (COLLECTIVES, "functional_reduce_scatter_on_2", "WrongOutput"),
    "194856_functional_all_gather_negative_dim": (COLLECTIVES, "functional_all_gather_on_2", ""),
    "178844_gloo_stacked_all_gather": (COLLECTIVES, "plain_all_gather_into_stack_on_2", "invalid tensor size"),
    "192920_gloo_strided_view": (COLLECTIVES, "plain_all_reduce_on_2", "WrongOutput"),
}  # fmt: skip


def test_a_sample_is_green(project):
    run = project.run(ROOT / "sweeps", "-mgloo", "--hypothesis-profile=sample", UNSHRUNK)
    assert run.status == 0, run
    calls = [report for report in run.reports if report["when"] == "call"]
    passed = [report["nodeid"] for report in calls if report["outcome"] == "passed"]
    for file in ("test_collectives.py", "test_expressions.py", "test_table_of_ops.py"):
        assert any(file in nodeid for nodeid in passed), run
    assert list(run.outcomes.values()).count("passed") > 0.7 * len(run.tests)


@pytest.mark.parametrize("bugs", [pytest.param(QUICK, id="some"), thorough(THE_REST, id="rest")])
def test_they_find_known_bugs_again(project, bugs):
    tests = {f"{ROOT}/sweeps/{file}::test_{name}[gloo]" for file, name, _ in bugs.values()}
    # With one hash seed, no hang of that bug costs the time of a timeout.
    env = {"CUDAREPRO_SWEEP_KNOWN": 1, "PYTHONHASHSEED": 0}
    run = project.run(*sorted(tests), "--sweep-all", UNSHRUNK, env=env)
    missed = []
    for bug, (_, name, words) in bugs.items():
        groups = re.split(r"(?m)^ +\d+\. ", run[f"test_{name}[gloo]"].text)[1:]
        if not any(words in group and f"known: {bug}" in group for group in groups):
            missed.append(bug)
    assert missed == [], run
