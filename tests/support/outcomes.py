"""What ranks did, as the parent would have gathered it, for tables of cases."""

from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._diagnosis.blame import diagnose
from pytest_cudarepro._facts.raised import Raised
from pytest_cudarepro._isolation.protocol.messages import Collective, Group, Report, Snapshot
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome, Step

FILE = Path("/project/test_it.py")
PEER_LOST = "Connection closed by peer [127.0.0.1]:5001"
TIMED_OUT = "Timed out waiting 2000ms for recv operation to complete"
NCCL = "NCCL error in: x.hpp:268, unhandled system error"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
OOM = "CUDA out of memory. Tried to allocate 2 GiB"
WORLD = Group("", "", ())


def error(message, line=1, type="RuntimeError", **more):
    return Raised(
        type=type, message=message, where=f"test_it.py:{line}", origin=f"test_it.py:{line}", **more
    )


def stack(line, inside=None):
    inner = f'  File "/lib/site-packages/torch/distributed/c10d.py", line 9 in {inside}\n'
    return f'Thread 0x1\n{inner if inside else ""}  File "{FILE}", line {line} in test_it\n'


def passed(*calls):
    return RankOutcome(0, Report({"outcome": "passed"}), snapshot=Snapshot({}, calls))


def skipped():
    return RankOutcome(0, Report({"outcome": "skipped"}), snapshot=Snapshot({}, ()))


def raised(*chain, at=1.0, line=1, gone=(), **more):
    """Each link of the chain is a message, or what `error` gives."""
    links = tuple(error(each, line) if isinstance(each, str) else each for each in chain)
    report = Report({"outcome": "failed"}, (links,), at=at, gone=gone)
    return RankOutcome(0, report, snapshot=Snapshot({}, ()), **more)


def died(status=-11, at=1.0, line=1, **more):
    return RankOutcome(0, status=status, died_at=at, stacks=stack(line) if line else "", **more)


def running(line=1, **more):
    return RankOutcome(0, stuck=True, stacks=stack(line), snapshot=Snapshot({}, ()), **more)


def call(name="all_reduce", group=WORLD, number=1, inputs="", pending=True):
    return Collective(group, name, number, inputs, pending)


def waiting(name="all_reduce", line=2, *, recorded=True, **more):
    snapshot = Snapshot({}, (call(name, **more),) if recorded else None)
    return RankOutcome(0, stuck=True, stacks=stack(line, name), snapshot=snapshot)


def numbered(outcomes):
    return tuple(replace(each, rank=rank, hash_seed="1") for rank, each in enumerate(outcomes))


def failure_of(*outcomes, timeout=None):
    return diagnose(Step(numbered(outcomes), timeout), FILE, 7)
