"""Small test modules, made from a seed, that run both under torchrun and in our ranks.

Nothing here knows what a test should give: torchrun decides that. A test never rests on an earlier
one, and no rank leaves its peers in a collective unless it dies, or torchrun's job would hang.
"""

import random
from dataclasses import dataclass

import random_leftovers

SCOPES = ("function", "class", "module", "session")
HEADER = """\
import ctypes, multiprocessing, os, pickle, random, socket, tempfile, time
import numpy, pytest
import torch.distributed as dist

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOCAL = os.environ.get("LOCAL_RANK"), os.environ.get("LOCAL_WORLD_SIZE")
PORT, ADDRESS = os.environ.get("MASTER_PORT"), os.environ.get("MASTER_ADDR")
FOLDER = tempfile.TemporaryDirectory()
RAN, AT_EXIT = [], []
pytestmark = pytest.mark.ranks({ranks}, backend="gloo", timeout={timeout}, reuse="REUSE" in os.environ)

{seeding}
DRAWN = random.random(), numpy.random.rand(), torch.rand(1).item()
OWN_PYTHON, OWN_NUMPY = random.Random({own_seed}), numpy.random.default_rng({own_seed})

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values

def forbidden(*args, **kwargs):
    raise OSError("patched")

def status_of_fork(action):
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    process.join()
    return process.exitcode

@atexit.register
def note_what_ran():
    for name in RAN:
        leftovers.note(f"{{__name__}} {{name}} {{RANK}}: ran")
    for action in AT_EXIT:
        action()
"""
SEEDING = "random.seed(1); numpy.random.seed(2); torch.manual_seed(3)"
DRAWS = (
    *("random.random()", "numpy.random.rand()", "torch.rand(1).item()"),
    *("DRAWN[0]", "DRAWN[1]", "DRAWN[2]", "OWN_PYTHON.random()", "OWN_NUMPY.random()"),
    *("hash('text')", "FOLDER.name", "os.getpid()", "(PORT, ADDRESS)"),
)
CLAIMS = (
    "RANK == process_group.rank",
    "RANK == 0",
    "WORLD == process_group.world_size",
    "WORLD == 1",
    "LOCAL == (str(process_group.rank), str(process_group.world_size))",
    "PORT == os.environ['MASTER_PORT']",
    "dist.is_torchelastic_launched()",
    "'PYTHONHASHSEED' in os.environ",
    "os.path.isdir(FOLDER.name)",
    "status_of_fork(lambda: sys.exit(RANK)) == 0",
    "status_of_fork(lambda: sys.exit(3)) == 3",
    "status_of_fork(forbidden) == 0",
)
PATCHES = (
    *("os, 'getpid', lambda: 1", "os, '_exit', forbidden", "os, 'read', forbidden"),
    *("pickle, 'loads', forbidden", "pickle, 'dumps', forbidden", "time, 'monotonic', forbidden"),
    *("socket.socket, 'sendall', forbidden", "socket, 'socket', forbidden"),
    *("ctypes, 'CDLL', forbidden", "torch.cuda, 'is_initialized', lambda: True"),
    *("torch.cuda, 'synchronize', forbidden", "dist, 'group', None"),
)
MARKS = (
    "skipif(WORLD < 2, reason='alone')",
    "skipif(WORLD > 1, reason='not alone')",
    "skipif(RANK == {rank}, reason='not this rank')",
    "xfail(RANK == {rank}, reason='this rank')",
    "xfail(raises=ValueError)",
)
FAULTS = ("assert False", "raise ValueError", "raise KeyError", "pytest.skip()", "pytest.xfail()")
DEATHS = ("ctypes.string_at(0)", "os._exit(3)", "os.kill(os.getpid(), 9)", "os.abort()")


@dataclass(frozen=True)
class Module:
    name: str
    source: str
    tests: tuple
    is_fatal: bool
    """A rank dies in or after its last test, so it needs a torchrun of its own."""


def batch(seed, size):
    """The number of ranks, and modules that can be imported into one process."""
    rng = random.Random(seed)
    ranks, seeding = rng.choice([2, 2, 2, 3]), rng.choice(["", SEEDING])
    # The fatal ones have fixed places, so that a small sample has one and no sample has too many.
    return ranks, [
        _module(rng, f"test_m{number}", ranks, seeding, is_fatal=number % 8 == 3)
        for number in range(size)
    ]


def _module(rng, name, ranks, seeding, *, is_fatal):
    own_seed = rng.choice(["", 7])
    weights = {_comparing: 3, _patching: 1, _faulty: 3, _leaving: 4, _collecting: 1}
    makers = rng.choices(list(weights), list(weights.values()), k=rng.randint(1, 3))
    makers[-1] = _fatal if is_fatal else makers[-1]
    # A timeout of its own ends a reused series with this module, as torchrun's job ends with it.
    timeout = 60 + is_fatal * (1 + rng.random())
    header = HEADER.format(ranks=ranks, seeding=seeding, own_seed=own_seed, timeout=timeout)
    # A test's name is unique in its batch, because what it leaves in other modules is named after it.
    tests = [f"{name}_{number}" for number in range(len(makers))]
    parts = [make(rng, test, ranks) for make, test in zip(makers, tests, strict=True)]
    source = "\n".join([random_leftovers.HEADER, header, *parts])
    return Module(name, source, tuple(tests), is_fatal)


def _test(rng, name, body, *, marks=(), up="pass", down="pass", scopes=SCOPES):
    """A test with a fixture of its own, which runs `up` and `down`."""
    lines = [
        f"@pytest.fixture(scope={rng.choice(scopes)!r})",
        f"def for_{name}(process_group):",
        *(f"    {line}" for line in (up, "yield os.getpid(), RANK", down)),
        *(f"@pytest.mark.{mark}" for mark in marks),
        f"def {name}(process_group, for_{name}, monkeypatch):",
        f"    assert for_{name} == (os.getpid(), RANK)",
        *(f"    {line}" for line in body),
    ]
    return "\n".join(lines) + "\n"


def _test_of(rng, name, code):
    return "\n".join([*code.on_import, _test(rng, name, code.in_test)])


def _comparing(rng, name, ranks):
    values = f"values = gathered({rng.choice(DRAWS)})"
    claim = rng.choice(["values[0] == values[1]", "values[-1] != values[-2]", *CLAIMS[:4]])
    return _test(rng, name, [f"RAN.append({name!r})", values, f"assert {claim}"])


def _patching(rng, name, ranks):
    patches = [f"monkeypatch.setattr({patch})" for patch in rng.sample(PATCHES, 3)]
    return _test(rng, name, [f"RAN.append({name!r})", *patches, f"assert {rng.choice(CLAIMS[:2])}"])


def _faulty(rng, name, ranks):
    def fault(chance):
        action = rng.choice(FAULTS)
        return f"if RANK == {rng.randrange(ranks)}: {action}" if rng.random() < chance else "pass"

    marks = [
        mark.format(rank=rng.randrange(ranks)) for mark in rng.sample(MARKS, rng.randint(0, 1))
    ]
    body = [f"assert {rng.choice(CLAIMS)}", fault(0.5), fault(0.3)]
    down = fault(0.2)
    # A wider fixture is torn down after another test under torchrun.
    scopes = SCOPES if down == "pass" else ["function"]
    return _test(rng, name, body, marks=marks, up=fault(0.3), down=down, scopes=scopes)


def _leaving(rng, name, ranks):
    subject = f"{{__name__}} {name} {{RANK}}"
    stages = [stage for stage in random_leftovers.STAGES if rng.random() < 0.7]
    code = random_leftovers.noting(rng, f"left_by_{name}", subject, stages)
    if rng.random() < 0.2:
        code += random_leftovers.noting_in_a_child(rng, name, subject)
    return _test_of(rng, name, code)


def _collecting(rng, name, ranks):
    code = random_leftovers.asking_the_collector(rng, name)
    code.in_test.append(rng.choice(["assert answer", "assert not answer"]))
    return _test_of(rng, name, code)


def _fatal(rng, name, ranks):
    is_the_rank = f"RANK == {rng.randrange(ranks)}"
    if rng.random() < 0.6:
        return _test_of(rng, name, random_leftovers.aborting(rng, f"left_by_{name}", is_the_rank))
    on_one_rank, death = f"if {is_the_rank}: ", rng.choice(DEATHS)
    match rng.choice(["up", "body", "down", "exit", "thread"]):
        case "body":
            return _test(rng, name, [on_one_rank + death, "dist.barrier()"])
        case "exit":
            return _test(rng, name, [f"{on_one_rank}AT_EXIT.append(lambda: {death})"])
        case "thread":
            return _test(rng, name, [f"{on_one_rank}threading.Timer(0.3, lambda: {death}).start()"])
        case phase:
            return _test(rng, name, [], **{phase: on_one_rank + death})
