"""The states of ranks, for tables of cases. Each function gives the fields of one `RankState`.

Calls are written as for `captures.call_records`, and the n-th of a rank is at `train.py:n`.
"""

import msgspec
from captures import calls

from pytest_cudarepro._diagnosis.diagnose import diagnose, survey
from pytest_cudarepro._facts.raised import Raised
from pytest_cudarepro._facts.rank_state import Death, Progress, RankState, RankStates
from pytest_cudarepro._facts.stacks import Stacks

FILE = "/project/test_it.py"
PEER_LOST = "Connection closed by peer [127.0.0.1]:5001"
TIMED_OUT = "Timed out waiting 2000ms for recv operation to complete"
NCCL = "NCCL error in: x.hpp:268, unhandled system error"
ILLEGAL = "CUDA error: an illegal memory access was encountered"
OOM = "CUDA out of memory. Tried to allocate 2 GiB"


def error(message, line=1, type="RuntimeError", **more):
    where = f"test_it.py:{line}"
    return Raised(type=type, message=message, where=where, origin=where, **more)


def dump(line, inside=None, file=FILE):
    inner = f'  File "/lib/site-packages/torch/distributed/c10d.py", line 9 in {inside}\n'
    return f'Thread 0x1\n{inner if inside else ""}  File "{file}", line {line} in test_it\n'


def passed(made=""):
    return {"progress": Progress.FINISHED, "made": made}


def skipped(made=""):
    return {"progress": Progress.GAVE_UP, "made": made}


def raised(*chain, at=1.0, line=1, gone=(), status=None, **more):
    """Each link of the chain is a message, or what `error` gives."""
    links = tuple(error(link, line) if isinstance(link, str) else link for link in chain)
    fields = {"errors": [links], "failed_at": at, "found_dead": gone, "report": "its traceback"}
    return skipped() | fields | {"death": status and Death(status=status)} | more


def died(status=-11, at=1.0, line=1, ran_out_of_memory=False, **more):
    death = Death(status=status, at=at, ran_out_of_memory=ran_out_of_memory)
    stacks = Stacks.of_dump(dump(line) if line else "")
    return skipped() | {"death": death, "stacks": stacks, "has_current_variables": False} | more


def running(line=1, made="", may_wait=False, **more):
    """In its own code. On NCCL, where it `may_wait` there, give its calls `on_gpu`."""
    found = Stacks.of_dump(dump(line))
    stacks = Stacks(threads=found.threads, where=found.where, may_wait=may_wait)
    return {"progress": Progress.RUNNING, "made": made, "stacks": stacks} | more


def waiting(made="all_reduce", **more):
    """In the last of these calls."""
    words = made.split()
    name = words[-1].partition("@")[0].partition(":")[0].partition(">")[0]
    stacks = Stacks.of_dump(dump(len(words), name, "/project/train.py"))
    return {"progress": Progress.RUNNING, "made": made, "stacks": stacks} | more


def inside(function, line=2, made=""):
    """In a function of torch.distributed that makes no recorded call, such as `new_group`."""
    return running(made=made) | {"stacks": Stacks.of_dump(dump(line, function))}


def state_of(fields, rank=0, size=1):
    fields = dict(fields)
    made = calls(fields.pop("made"), size)
    if fields.pop("on_gpu", False):
        made = list(map(_on_gpu, made))
    return RankState(rank=rank, calls=made, hash_seed="1", **fields)


def states_of(*ranks, size=None):
    return {rank: state_of(fields, rank, size or len(ranks)) for rank, fields in enumerate(ranks)}


def situation_of(*ranks, timeout=None, size=None):
    return survey(
        RankStates(
            ranks=states_of(*ranks, size=size),
            missing=range(len(ranks), size or 0),
            timed_out_after=timeout,
            file_name="test_it.py",
            seed=7,
        )
    )


def failure_of(*ranks, **options):
    return diagnose(situation_of(*ranks, **options))


def _on_gpu(call):
    def moved(layouts):
        return tuple((msgspec.structs.replace(layout, device="cuda"), n) for layout, n in layouts)

    return msgspec.structs.replace(call, inputs=moved(call.inputs), outputs=moved(call.outputs))
