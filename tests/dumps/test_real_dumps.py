"""The dumps of a real job name the same rank as a capture of that job does."""

import pytest
from captures import blamed_by_capture_and_dumps
from harness import thorough, torch_is

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch_is("<2.8"), reason="gloo has no flight recorder yet"),
]


@pytest.mark.parametrize(
    ("program", "rank"),
    [
        ("sleeps_before_a_collective", 1),
        ("waits_through_two_groups", 2),
        thorough("sleeps_after_a_receive_from_any", 2),
        thorough("sleeps_in_a_module_of_the_project", 1),
        ("skips_a_collective_before_the_gradients", 1),
        thorough("calls_another_collective", 2),
        thorough("two_sleep", None),
    ],
)
def test_a_job_that_hangs_on_gloo(project, program, rank):
    assert blamed_by_capture_and_dumps(project, program, 3, "gloo") == [("hang", rank)] * 3
