"""The dumps of torch's NCCL backend name the same rank as a capture of the job does."""

import pytest
from captures import blamed_by_capture_and_dumps


@pytest.mark.parametrize(
    ("program", "rank"),
    [
        ("sleeps_on_the_gpus", 1),
        ("swaps_two_groups_on_the_gpus", 2),
        ("stops_a_pipeline_on_the_gpus", 0),
    ],
)
def test_a_job_that_hangs_on_nccl(project, program, rank):
    answers = blamed_by_capture_and_dumps(project, program, 3, "nccl", {"PRETEND_GPUS": 3})
    assert answers == [("hang", rank)] * 3
