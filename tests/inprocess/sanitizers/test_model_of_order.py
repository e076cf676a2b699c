"""The model of `streams` against an oracle that keeps, for each op, the set of all ops before it."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_cudarepro._inprocess.sanitizers import spans
from pytest_cudarepro._inprocess.sanitizers.extents import ALL, MAYBE, SOME
from pytest_cudarepro._inprocess.sanitizers.streams.memory import Memory, Work
from pytest_cudarepro._inprocess.sanitizers.streams.order import Order

START, HOST = 4096, None
STREAMS = [(0, 0), (0, 7), (0, 8), (1, 0)]
"""Devices and handles. Both default streams have the handle 0."""
PARTS = {
    "all": (range(16), spans.strided(START, [16], [1], 1)),
    "top": (range(8), spans.strided(START, [8], [1], 1)),
    "bottom": (range(8, 16), spans.strided(START + 8, [8], [1], 1)),
    "even": (range(0, 16, 2), spans.strided(START, [8], [2], 1)),
    "odd": (range(1, 16, 2), spans.strided(START + 1, [8], [2], 1)),
}
stream, event = st.integers(0, len(STREAMS) - 1), st.integers(0, 1)
part = st.sampled_from(list(PARTS))
use = st.tuples(st.just("use"), stream, part, st.booleans())
follow = st.tuples(st.just("follow"), stream, stream)
STEPS = st.one_of(
    *(use, use.map(tuple), follow, follow.map(tuple)),
    st.tuples(st.just("use"), st.just(HOST), part, st.booleans()),
    st.tuples(st.sampled_from(["record", "wait"]), event, stream),
    st.tuples(st.just("synchronize_event"), event),
    st.tuples(st.just("synchronize_stream"), stream),
    st.tuples(st.just("synchronize_device"), st.integers(0, 1)),
)


class Oracle:
    def __init__(self):
        self.ops = []
        self.before = {actor: set() for actor in [*range(len(STREAMS)), HOST]}
        self.events = {}

    def use(self, actor, part, writes):
        """The earlier ops that race with this one."""
        known = self.before[actor] | self.before[HOST]
        racing = []
        for number, (_, its_part, it_writes) in enumerate(self.ops):
            shares = set(PARTS[part][0]) & set(PARTS[its_part][0])
            if number not in known and shares and (writes or it_writes):
                racing.append(number)
        self.before[actor].add(len(self.ops))
        self.ops.append((actor, part, writes))
        return racing

    def record(self, event, stream):
        self.events[event] = set(self.before[stream])

    def wait(self, event, stream):
        self.before[stream] |= self.events.get(event, set())

    def follow(self, stream, other):
        self.before[stream] |= self.before[other]

    def synchronize_event(self, event):
        self.wait(event, HOST)

    def synchronize_stream(self, stream):
        self.follow(HOST, stream)

    def synchronize_device(self, device):
        for stream, (its_device, _) in enumerate(STREAMS):
            if its_device == device:
                self.synchronize_stream(stream)


class Model:
    """The calls that the listener makes for the same steps."""

    def __init__(self):
        self.order, self.memory = Order(), Memory()
        self.streams = [self.order.stream(*place) for place in STREAMS]
        self.memory.allocate(START, self.streams[0])
        self.ops = 0

    def races(self, actor, part, writes, extent=ALL):
        touch, name = (PARTS[part][1], writes, extent), str(self.ops)
        self.ops += 1
        block = self.memory.block_at(START)
        if actor is HOST:
            host = self.order.host
            return self.memory.races_of(block, Work(host, 0, name, ()), touch, host)
        stream = self.streams[actor]
        work = Work(stream, self.order.tick(stream), name, ())
        if self.memory.add_if_alone(touch[0][0], work, touch):
            return []
        races = self.memory.races_of(block, work, touch, stream)
        block.add(work, touch)
        return races

    def use(self, *arguments):
        races = self.races(*arguments)
        assert all(race.is_certain for race in races)
        return [int(race.earlier.work.op) for race in races]

    def record(self, event, stream):
        self.order.record(event, self.streams[stream])

    def wait(self, event, stream):
        self.order.wait(event, self.streams[stream])

    def follow(self, stream, other):
        self.record(99, other)
        self.wait(99, stream)

    def synchronize_event(self, event):
        self.order.synchronize_event(event)

    def synchronize_stream(self, stream):
        self.order.synchronize(self.streams[stream].clock)

    def synchronize_device(self, device):
        self.order.synchronize_device(device)

    def free_and_allocate_again(self):
        self.memory.free(START, ())
        self.memory.bury(lambda _: True)
        self.memory.allocate(START, self.streams[0])


def test_it_finds_the_races_of_the_oracle_and_no_other():
    seen = Counter()

    @settings(max_examples=500, derandomize=True, deadline=None, database=None)
    @given(st.lists(STEPS, min_size=6, max_size=24))
    def compare(steps):
        oracle, model = Oracle(), Model()
        for name, *arguments in steps:
            wanted, found = getattr(oracle, name)(*arguments), getattr(model, name)(*arguments)
            if name == "use":
                # Of an actor's equal uses, the model keeps only the last.
                last = {oracle.ops[number]: number for number in wanted}
                assert sorted(found) == sorted(last.values())
                seen[bool(wanted)] += 1

    compare()
    assert min(seen[True], seen[False]) > 200


def test_a_write_to_a_block_that_was_handed_out_again():
    seen = Counter()

    @settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @given(st.lists(STEPS, min_size=2, max_size=8), st.lists(follow, max_size=2), part)
    def compare(before_the_free, after_it, written):
        oracle, model = Oracle(), Model()
        for name, *arguments in before_the_free:
            getattr(oracle, name)(*arguments), getattr(model, name)(*arguments)
        model.free_and_allocate_again()
        for _, *arguments in after_it:
            oracle.follow(*arguments), model.follow(*arguments)
        races, is_racy = model.races(0, written, True), bool(oracle.use(0, written, True))
        assert {race.sort for race in races} == ({"reuse"} if is_racy else set())
        seen[is_racy] += 1

    compare()
    assert min(seen[True], seen[False]) > 30


def test_a_recorded_stream_is_the_allocators_business():
    model = Model()
    model.use(1, "all", False)
    model.memory.block_at(START).recorded = (model.streams[1],)
    model.free_and_allocate_again()
    assert model.races(0, "all", True) == []


def test_a_side_stream_must_wait_for_the_last_tenant_of_new_memory():
    for waits, sorts in ((False, ["new-block"]), (True, [])):
        model = Model()
        model.use(0, "top", False)
        model.free_and_allocate_again()
        if waits:
            model.follow(1, 0)
        assert model.races(1, "bottom", True) == []
        assert [race.sort for race in model.races(1, "all", True)] == sorts


def test_a_race_is_certain_only_where_the_two_must_meet():
    def is_certain(first, second):
        model = Model()
        model.races(0, first[0], True, first[1])
        [race] = model.races(1, second[0], True, second[1])
        return race.is_certain

    assert is_certain(("all", ALL), ("top", SOME)) and is_certain(("top", SOME), ("all", ALL))
    assert not is_certain(("top", ALL), ("all", SOME))
    assert not is_certain(("all", SOME), ("all", SOME))
    assert not is_certain(("all", ALL), ("all", MAYBE))


def test_a_block_remembers_only_so_many_touches():
    order, memory = Order(), Memory()
    stream = order.stream(0, 0)
    block = memory.allocate(START, stream)
    for length in range(1, 5000):
        work, touch = (
            Work(stream, order.tick(stream), "", ()),
            ((START, START + length, None), 1, ALL),
        )
        if not memory.add_if_alone(START, work, touch):
            block.add(work, touch)
    assert len(block.of_owner) <= 512 and touch in block.of_owner
