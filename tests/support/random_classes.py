"""Test classes for PyTorch's two harnesses, made from a seed, each in a module of its own.

Nothing here knows what a test should give: its harness decides that. A rank costs seconds there, so
each test notes many facts about its process, leaves things for the process's end, and only then
passes, fails or skips. The subject of a note begins with the module, the rank, and the test or `end`.

An adopted test is meant to differ where the harness overlooks something, so these are not generated:

- `MultiProcessTestCase` reads only rank 0's exit code, unless another rank raises an `Exception`.
- `MultiProcContinuousTest` reads no exit code, lets one rank's skip cover a later rank's failure,
  and skips the rest of a class after a failure. It takes 75 s to notice that a rank has died.
"""

import random
from dataclasses import dataclass

import random_leftovers
from random_leftovers import Code

INI = """\
[pytest]
filterwarnings = error:an old function:DeprecationWarning
log_level = INFO
"""
LIBRARY = """\
import logging

SETTINGS = {}
logger = logging.getLogger("library")
logger.propagate = False
"""
CONFTEST = """\
import logging, os, sys
import library, pytest, torch

library.SETTINGS["conftest"] = True
library.logger.addHandler(logging.NullHandler())
torch.set_printoptions(precision=2)
os.environ["FROM_CONFTEST"] = "1"
sys.path.append("/from/conftest")

@pytest.fixture(autouse=True)
def for_every_test(monkeypatch):
    monkeypatch.setitem(library.SETTINGS, "fixture", True)
    monkeypatch.setenv("FROM_FIXTURE", "1")
"""
HEADER = """\
import logging, multiprocessing, os, random, signal, subprocess, unittest, warnings
import library
import torch.distributed as dist
from torch.testing._internal import common_distributed as harness

VARIABLES_ON_IMPORT = dict(os.environ)
RAN = []

def observe(subject, expression, self):
    try:
        value = eval(expression)
    except Exception as error:
        value = type(error)
    leftovers.note(f"{subject} {expression}: {value!r}")

def note_if_spawned():
    with open("/proc/self/cmdline") as file:
        if "--multiprocessing-fork" in file.read():
            leftovers.note(f"spawned: {__name__}")

def status_of_child(context):
    process = context.Process(target=sys.exit, args=[3])
    process.start()
    process.join()
    return process.exitcode
"""
FRESH = """\
class Test(harness.MultiProcessTestCase):
    world_size = {ranks}

    def setUp(self):
        super().setUp()
        self.from_set_up = library.SETTINGS["setUp"] = True
        self.special_return_code_checks[self.test_0.__wrapped__] = {expected_status}
        os.environ["FROM_SET_UP"] = {variable!r}
        self._spawn_processes()
        os.environ["AFTER_THE_START"] = "1"
        self.addCleanup(os.environ.pop, "AFTER_THE_START")
"""
CONTINUOUS = """\
class Test(harness.MultiProcContinuousTest):
    world_size = {ranks}

    @classmethod
    def backend_str(cls):
        return "gloo"

    def setUp(self):
        self.from_set_up = library.SETTINGS["setUp"] = True
        os.environ["FROM_SET_UP"] = {variable!r} + self._testMethodName
        super().setUp()
"""
JOIN = (
    "store = dist.FileStore(self.file_name, self.world_size)",
    "dist.init_process_group('gloo', store=store, rank=self.rank, world_size=self.world_size)",
)
REDUCE = (
    "dist.all_reduce(total := torch.tensor(1))",
    "self.assertEqual(total.item(), self.world_size)",
)
FACTS = (
    # What pytest, the conftest and setUp have changed in the pytest process
    "library.SETTINGS",
    "str(torch.tensor(1 / 3))",
    "hasattr(self, 'from_set_up')",
    "library.logger.handlers",
    "[type(handler) for handler in logging.root.handlers]",
    "logging.root.level",
    "warnings.warn('an old function', DeprecationWarning)",
    "type(sys.stdout)",
    "sys.stdin.read()",
    # Imports
    "'conftest' in sys.modules",
    "[name for name in sys.modules if name.startswith('test_c')]",
    "type(__loader__)",
    "'/from/conftest' in sys.path",
    # Variables
    "os.getenv('FROM_CONFTEST'), os.getenv('FROM_FIXTURE')",
    "os.getenv('FROM_SET_UP'), os.getenv('AFTER_THE_START')",
    "VARIABLES_ON_IMPORT.get('FROM_SET_UP'), VARIABLES_ON_IMPORT.get('FROM_FIXTURE')",
    "os.getenv('RANK'), os.getenv('LOCAL_RANK'), os.getenv('WORLD_SIZE'), os.getenv('MASTER_PORT')",
    "os.getenv('PYTEST_CURRENT_TEST')",
    # The process and its children
    "multiprocessing.current_process().name",
    "multiprocessing.current_process().daemon",
    "multiprocessing.parent_process().name, multiprocessing.parent_process().is_alive()",
    "multiprocessing.get_start_method(allow_none=True)",
    "threading.current_thread().name, signal.getsignal(signal.SIGTERM)",
    "status_of_child(multiprocessing)",
    "status_of_child(multiprocessing.get_context('fork'))",
    "subprocess.getoutput('echo $FROM_SET_UP')",
    "random.random(), torch.rand(1).item()",
    "RAN",
)
FACTS_IN_A_TEST = 10
STAGES = (
    (*random_leftovers.THREADS, random_leftovers.EARLY_THREAD),
    *random_leftovers.STAGES_WITHOUT_THREADS,
)

FAILURES = ("self.assertEqual(1, 2)", "assert False", "raise ValueError")
EXITS_THAT_SKIP = (
    "sys.exit(harness.TEST_SKIPS['small_worldsize'].exit_code)",
    "sys.exit(harness.TEST_SKIPS['generic'].exit_code)",
)
SKIPS = ("self.skipTest('not here')", "raise unittest.SkipTest", "import pytest; pytest.skip()")
CLEAN_EXITS = ("sys.exit()", "sys.exit(0)", "os._exit(0)")
DEATHS = ("sys.exit(3)", "os._exit(3)", "os._exit(73)", "os.abort()", "os.kill(os.getpid(), 9)")
DECORATORS = ("harness.skip_if_lt_x_gpu(8)", "harness.requires_gloo()", "unittest.skip('never')")


@dataclass(frozen=True)
class Class:
    name: str
    """The name of its module."""
    source: str
    tests: tuple


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How a test comes to its outcome."""

    code: Code
    decorator: str | None = None
    expected_status: int = 0
    is_abrupt: bool = False
    """The process may end at once, so whether a thread or a child has had its turn is chance."""


def batch(seed, size):
    rng = random.Random(seed)
    makers = rng.choices([_fresh, _continuous], [3, 1], k=size)
    return [make(rng, f"test_c{number}") for number, make in enumerate(makers)]


def _fresh(rng, name):
    ranks = rng.choice([1, 1, 2])
    ending = _ending_of_a_fresh_test(rng, name, ranks)
    code = _observing(rng, name, "test_0")
    if ranks > 1:
        # The ranks meet, so that each has noted its facts before another's failure stops it. They
        # destroy their group, because a process that exits with a live one sometimes aborts.
        code.in_test += [*JOIN, *REDUCE, "dist.barrier()", "dist.destroy_process_group()"]
    if ending.is_abrupt:
        code += _leaving(rng, name, random_leftovers.STAGES_WITHOUT_THREADS)
    else:
        code += _leaving(rng, name, STAGES)
        if rng.random() < 0.3:
            code += random_leftovers.noting_in_a_child(rng, name, f"{name} {{self.rank}} end")
    code += ending.code
    start = FRESH.format(
        ranks=ranks, variable=rng.choice("ab"), expected_status=ending.expected_status
    )
    method = _method("test_0", code.in_test, ending.decorator)
    return Class(name, _source(code.on_import, start, [method]), ("test_0",))


def _ending_of_a_fresh_test(rng, name, ranks):
    any_rank = f"self.rank == {rng.randrange(ranks)}"
    with_rank_0 = rng.choice(["self.rank == 0", "True"])
    weights = {
        "pass": 4,
        "failure": 2,
        "expected failure": 1,
        "skip": 3,
        "decorator": 1,
        "clean exit": 3,
        "death": 2,
        "expected exit": 1,
        "fault at exit": 4,
    }
    match _weighted(rng, weights):
        case "pass":
            return Ending(code=Code())
        case "failure":
            return Ending(code=_one_of(rng, FAILURES, any_rank))
        case "expected failure":
            code = _one_of(rng, FAILURES, any_rank)
            return Ending(code=code, decorator="unittest.expectedFailure")
        case "skip":
            return Ending(code=_one_of(rng, SKIPS + EXITS_THAT_SKIP, with_rank_0))
        case "decorator":
            return Ending(code=Code(), decorator=rng.choice(DECORATORS))
        case "clean exit":
            return Ending(code=_one_of(rng, CLEAN_EXITS, any_rank), is_abrupt=True)
        case "death":
            return Ending(code=_one_of(rng, DEATHS, with_rank_0), is_abrupt=True)
        case "expected exit":
            code = _one_of(rng, ["sys.exit(3)", "os._exit(3)", "pass"], with_rank_0)
            return Ending(code=code, expected_status=3, is_abrupt=True)
        case "fault at exit":
            return Ending(code=random_leftovers.aborting(rng, f"{name}_fatal", with_rank_0))


def _continuous(rng, name):
    ranks = rng.choice([1, 2])
    tests = [f"test_{number}" for number in range(rng.randint(2, 4))]
    leaving_test = rng.choice(tests)
    on_import, methods = [], []
    for test in tests:
        code = _observing(rng, name, test) + Code(in_test=list(REDUCE))
        if test == leaving_test:
            code += _leaving(rng, name, STAGES)
        ending = _ending_of_a_continuous_test(rng, ranks, may_fail=test == tests[-1])
        on_import += code.on_import
        methods.append(_method(test, code.in_test + ending.code.in_test, ending.decorator))
    start = CONTINUOUS.format(ranks=ranks, variable=rng.choice("ab"))
    return Class(name, _source(on_import, start, methods), tuple(tests))


def _ending_of_a_continuous_test(rng, ranks, *, may_fail):
    any_rank = f"self.rank == {rng.randrange(ranks)}"
    if may_fail and rng.random() < 0.4:
        return Ending(code=_one_of(rng, (*FAILURES, *SKIPS, "sys.exit(0)"), any_rank))
    match _weighted(rng, {"pass": 4, "skip": 1, "decorator": 1}):
        case "pass":
            return Ending(code=Code())
        case "skip":
            return Ending(code=_one_of(rng, EXITS_THAT_SKIP, any_rank))
        case "decorator":
            return Ending(code=Code(), decorator=rng.choice(DECORATORS))


def _observing(rng, name, test):
    subject = f"{name} {{self.rank}} {test}"
    code = Code(in_test=["note_if_spawned()", f"RAN.append({test!r})"])
    for fact in rng.sample(FACTS, FACTS_IN_A_TEST):
        code.in_test.append(f'observe(f"{subject}", {fact!r}, self)')
    if rng.random() < 0.3:
        code += random_leftovers.asking_the_collector(rng, f"{name}_{test}")
        code.in_test.append(f'leftovers.note(f"{subject} collector: {{answer}}")')
    return code


def _leaving(rng, name, stages):
    return random_leftovers.noting(rng, f"left_by_{name}", f"{name} {{self.rank}} end", stages)


def _weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def _one_of(rng, statements, condition):
    return Code(in_test=[f"if {condition}: {rng.choice(statements)}"])


def _method(name, body, decorator):
    lines = [f"@{decorator}"] if decorator else []
    lines += [f"def {name}(self):", *(f"    {line}" for line in body)]
    return "".join(f"    {line}\n" for line in lines)


def _source(on_import, start, methods):
    return "\n".join([random_leftovers.HEADER, HEADER, *on_import, "", start, *methods])
