"""The rule behind leases, under any order of arrivals, retries and releases."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.placement import place
from pytest_cudarepro._hardware.queueing import LeaseRequest, blocked
from pytest_cudarepro._plan.markers import GpuNeeds

GPUS = [Gpu(index=index, uuid=f"GPU-{index}", memory_bytes=2 - index % 2) for index in range(8)]
NEEDS = [None, GpuNeeds(), GpuNeeds(alone=True), GpuNeeds(2, memory=2), *map(GpuNeeds, (2, 4, 8))]
WORKERS = 10
moves = st.lists(
    st.tuples(st.integers(0, WORKERS - 1), st.sampled_from(NEEDS)), min_size=30, max_size=300
)


class Table:
    def __init__(self):
        self.requests, self.placements, self.clock = {}, {}, 0

    def move(self, worker, needs):
        """An idle worker asks, a waiting one tries again, and a running one finishes."""
        request = self.requests.pop(worker, None)
        if request and request.granted:
            return
        if request is None:
            self.clock += 1
            placement = place(needs, isolated=False, own=[GPUS[worker % 8]], usable=GPUS)
            self.placements[worker] = placement
            request = LeaseRequest(
                arrival=self.clock,
                uuids=frozenset(gpu.uuid for gpu in placement.pool),
                exclusive=placement.exclusive,
            )
        placement, taken = self.placements[worker], blocked(request, self.requests.values())
        gpus = placement.pick([gpu for gpu in placement.pool if gpu.uuid not in taken])
        if gpus:
            assert len(gpus) == (placement.needs.count if placement.needs else 1)
            request = replace(request, uuids=frozenset(gpu.uuid for gpu in gpus), granted=True)
            for other in self.requests.values():
                if other.granted and (other.exclusive or request.exclusive):
                    assert not other.uuids & request.uuids, "booked twice"
        self.requests[worker] = request

    def waiting(self):
        return {request.arrival for request in self.requests.values() if not request.granted}


@settings(derandomize=True, deadline=None, max_examples=200)
@given(moves, st.sampled_from(NEEDS), st.permutations(range(WORKERS)))
def test_no_double_booking_deadlock_or_starvation(history, rivals_need, order):
    table = Table()
    for worker, needs in history:
        table.move(worker, needs)
    waiters = table.waiting()
    # New requests keep coming. Each round frees all holders, so the next serves the earliest waiter.
    for _ in range(2 * WORKERS):
        for worker in order:
            table.move(worker, rivals_need)
    assert not waiters & table.waiting()
