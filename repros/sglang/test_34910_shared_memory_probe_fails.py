"""Start-up hangs if the first rank cannot make the shared memory that tells who is on its host.

Cause: in_the_same_node_as suppresses that OSError, and with it skips the broadcast that the other
ranks wait for. In the report macOS refuses the segment's name. Here Linux refuses its size.
"""

import resource

import pytest

pytestmark = [
    pytest.mark.ranks(2, backend="gloo", timeout=30),
    pytest.mark.versions(sglang=">=0.5.9"),
]


def probe(process_group, limited_rank):
    from sglang.srt.distributed.parallel_state import in_the_same_node_as

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if process_group.rank == limited_rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        return in_the_same_node_as(process_group.group, source_rank=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.repro(
    "https://github.com/sgl-project/sglang/pull/34910", expect="hang", match="broadcast"
)
def test_source_rank_is_limited(process_group):
    assert len(probe(process_group, limited_rank=0)) == 2


@pytest.mark.control
def test_other_rank_is_limited(process_group):
    assert probe(process_group, limited_rank=1) == [True, True]
