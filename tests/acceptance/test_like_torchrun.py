"""A rank is what torchrun would have started: that it is a fork never shows in an outcome."""

import re

import pytest
from harness import TWO_HASH_SEEDS, source, thorough

pytestmark = pytest.mark.slow

RANKED = """
pytestmark = pytest.mark.ranks(3, backend="gloo", timeout=60)

def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
"""
ON_IMPORT = """
import atexit, copy, random, shutil, tempfile, threading
import numpy
from conftest import IN_CONFTEST

NAMES = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
IN_MODULE = {name: os.environ.get(name) for name in NAMES}
RANK, WORLD = int(IN_MODULE["RANK"] or 0), int(IN_MODULE["WORLD_SIZE"] or 1)
DRAWN = random.random(), numpy.random.rand(), torch.rand(1).item()
PYTHON, NUMPY, LEGACY = random.Random(), numpy.random.default_rng(), numpy.random.RandomState()
TWIN, SEEDED = copy.deepcopy((NUMPY, PYTHON)), numpy.random.default_rng(2**127 + 5)
FOLDER, OTHER = tempfile.TemporaryDirectory(), tempfile.mkdtemp()
Path(FOLDER.name, "data").write_text("made on import")
atexit.register(shutil.rmtree, OTHER)
(INNER := Path(tempfile.mkdtemp(), 'inner')).touch()
atexit.register(INNER.unlink)
AT_EXIT = []
atexit.register(lambda: [action() for action in AT_EXIT])

def test_variables():
    assert IN_MODULE == {name: os.environ[name] for name in NAMES} and IN_CONFTEST == str(RANK)
    assert "PYTHONHASHSEED" not in os.environ and dist.is_torchelastic_launched()

@pytest.mark.skipif(WORLD < 3, reason="too few")
def test_skipif_that_holds_only_in_the_parent(): pass

@pytest.mark.parametrize("_", [pytest.param(0, marks=[pytest.mark.skip] * (WORLD < 3))])
def test_skip_that_only_the_parent_adds(_): pass

@pytest.mark.skipif(RANK != 1, reason="not this rank")
def test_only_one_rank_runs_and_fails(process_group):
    assert False

@pytest.mark.parametrize("again", range(2))
def test_draws(process_group, again, record_property):
    draws = [*DRAWN, random.random(), numpy.random.rand(), torch.rand(1).item()]
    draws += [PYTHON.random(), (own := NUMPY.random()), LEGACY.rand()]
    assert [own, draws[-3]] == [each.random() for each in TWIN]
    assert SEEDED.random() == numpy.random.default_rng(2**127 + 5).random()
    assert all(len(set(values)) == 3 for values in zip(*gathered(draws)))
    hashes = gathered(hash("text"))
    assert len(set(hashes)) == 3
    record_property("draws", gathered(draws[3:]))

def test_no_store_is_started_unless_needed(process_group):
    import psutil
    tasks = [Path(f"/proc/{each.pid}/task") for each in psutil.Process().parents()[1].children(True)]
    names = [path.read_text() for folder in tasks for path in folder.glob("*/comm")]
    assert names and not [name for name in names if "tcpstore" in name]

def test_report_of_a_failure(process_group, record_property):
    record_property("seen", gathered([hash("text"), *DRAWN, random.random(), NUMPY.random()]))
    assert False

@pytest.mark.parametrize("again", range(3))
def test_temporary_folders(again):
    assert Path(FOLDER.name, "data").read_text() == "made on import" and os.listdir(OTHER) == []
    Path(OTHER, "used").touch()
    assert INNER.exists()

def test_exit_handler_crashes():
    if RANK == 2:
        AT_EXIT.append(os.abort)

@pytest.mark.parametrize(("action", "status"), [("1 / 0", 1), ("sys.exit(3)", 3), ("None", 0)])
def test_fork_that_runs_on(action, status):
    if (pid := os.fork()) == 0:
        eval(action)
        return
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == status

@pytest.mark.filterwarnings("error")
def test_late_error_in_a_thread():
    threading.Timer(0.3, lambda: 1 / 0).start()

class Cycle:
    def __del__(self):
        raise ValueError("freed twice")

def test_late_error_in_a_cycle():
    cycle = Cycle()
    cycle.me = cycle

@pytest.mark.parametrize("fails", [False, True])
def test_patches(monkeypatch, process_group, fails):
    import builtins, faulthandler, gc, pickle, select, socket, struct, traceback, _thread
    def forbidden(*args, **kwargs):
        raise AssertionError("must not be used")
    for owner, names in {
        os: "getpid _exit read open write", pickle: "loads dumps", select: "poll", struct: "pack",
        socket.socket: "sendall sendmsg recvmsg", socket: "recv_fds", time: "monotonic",
        traceback: "walk_stack", _thread: "start_new_thread", ctypes: "CDLL", gc: "collect",
        torch.cuda: "is_initialized synchronize device_count",
    }.items():
        for name in names.split():
            monkeypatch.setattr(owner, name, forbidden)
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    assert not (fails and process_group.rank == 1)

CASES = {(name, len(name)) for name in "one two three four five six".split()}
BUG = pytest.mark.repro("url", expect="wrong-result")

@pytest.mark.parametrize("case", [pytest.param(c, marks=[BUG] * (c[0] == "six")) for c in CASES])
def test_set(process_group, request, case):
    assert len(set(gathered((case, request.node.nodeid)))) == 1 and case[0] != "six"

RANDOM = torch.randn(3), torch.randn(3).to_sparse(), [random.random() for _ in range(30_000)]

@pytest.mark.parametrize("values", RANDOM)
def test_random_parameter(process_group, values):
    assert any(values is own for own in RANDOM) and len(set(gathered(repr(values)))) == 3

@pytest.mark.parametrize(("peer", "step"), [((RANK + n) % 3, n) for n in range(3)], ids="abc")
def test_parameter_that_follows_from_the_rank(peer, step):
    assert peer == (RANK + step) % 3

@pytest.mark.parametrize("rank", [(RANK + n) % 3 for n in range(3)], ids=["hop0", "hop1", "hop2"])
def test_parameters_that_ranks_have_in_another_order(request, rank):
    assert (rank == RANK) == request.node.name.endswith("[hop0]")

@pytest.mark.parametrize("device", [("cpu", RANK + n) for n in range(2)])
def test_cases_that_overlap_between_ranks(request, device):
    assert (device[1] == RANK) == request.node.name.endswith("[device0]")

FUNCTIONS = {"add": lambda: WORLD + 2, "times": lambda: WORLD * 2, "less": lambda: WORLD - 2}

@pytest.mark.parametrize("function", [FUNCTIONS[name] for name in set(FUNCTIONS)])
def test_functions_on_one_line(process_group, function):
    assert len(set(gathered(function()))) == 1

@pytest.mark.parametrize("own", [sys.stderr, os.environ])
def test_parameter_that_each_process_has_for_itself(own): pass

@pytest.mark.parametrize("values", [(lambda: 0, os.getpid())])
def test_parameter_that_cannot_be_pickled(values): pass

def test_exit_handler_crashes_after_a_late_warning():
    test_late_error_in_a_cycle()
    AT_EXIT.extend([lambda: time.sleep(0.3), os.abort] * (RANK == 1))

def test_no_imports(monkeypatch):
    monkeypatch.setattr("builtins.__import__", None)
"""
NOT_PASSING = {
    "test_exit_handler_crashes_after_a_late_warning": ("error", "rank 1: crash"),
    "test_only_one_rank_runs_and_fails": ("failed", "rank 1: wrong-result"),
    "test_report_of_a_failure": ("failed", "all ranks: wrong-result"),
    "test_exit_handler_crashes": ("error", "rank 2: crash (SIGABRT)"),
    "test_patches[True]": ("failed", "rank 1: wrong-result in test_it.py"),
}
if pytest.version_tuple >= (8, 4):  # an older pytest does not look for these either
    NOT_PASSING["test_late_error_in_a_thread"] = ("error", "exception in test_it.py:")


@pytest.fixture(scope="module", params=["fast", thorough("plain")])
def ran(new_project, request):
    project = new_project().write(RANKED + ON_IMPORT).write("", "temporary/keep")
    project.write("IN_CONFTEST = os.environ.get('RANK')", "conftest.py")

    def run(*options, **variables):
        return project.run(
            f"-ocudarepro_fast_path={request.param == 'fast'}",
            *options,
            env={"TMPDIR": project.folder / "temporary", **TWO_HASH_SEEDS, **variables},
        )

    return project, run(), run, request.param


def test_outcomes(ran):
    run = ran[1]
    others = {name: test for name, test in run.tests.items() if name not in NOT_PASSING}
    assert {
        name: test.text
        for name, test in others.items()
        if "test_set[" not in name and test.outcome != "passed"
    } == {}
    for name, (outcome, text) in NOT_PASSING.items():
        assert run[name].outcome == outcome and text in run[name].text, run[name].text
    assert "imports them anew" not in run.output


def test_a_marker_stays_with_its_value(ran):
    outcomes = [outcome for name, outcome in ran[1].outcomes.items() if "test_set[" in name]
    assert sorted(outcomes) == [*["passed"] * 5, "xfailed"]


def test_each_test_draws_anew(ran):
    first, second = (ran[1][f"test_draws[{again}]"].properties["draws"] for again in (0, 1))
    assert not set(first[0]) & set(second[0])


def test_the_report_has_what_repeats_a_failure(ran):
    failure = ran[1]["test_report_of_a_failure"]
    seed = re.search(r"CUDAREPRO_SEED=(\d+) .*PYTHONHASHSEED=\d+ on rank 0;", failure.text)[1]
    again = ran[2]("-k", "report_of", CUDAREPRO_SEED=seed)["test_report_of_a_failure"]
    assert again.properties["seen"] == failure.properties["seen"]


@pytest.mark.skipif(pytest.version_tuple < (8, 4), reason="pytest itself does not look for these")
def test_late_warnings_and_a_forks_traceback_are_shown(ran):
    assert "ValueError: freed twice" in ran[1].output
    assert "ZeroDivisionError" in ran[1]["test_fork_that_runs_on[1 / 0-1]"].output


def test_no_temporary_folder_is_left(project):
    project.write("", "temporary/keep").write(
        "import tempfile\nFOLDER = tempfile.TemporaryDirectory()\n"
        "@pytest.mark.ranks(3, backend='gloo')\ndef test_it(): os.abort()"
    ).run(env={"TMPDIR": project.folder / "temporary"})
    assert [path.name for path in (project.folder / "temporary").iterdir()] == ["keep"]


@source("""
    import atexit
    FILE = Path(f"made-{os.getpid()}")
    FILE.touch()
    atexit.register(FILE.unlink)

    @pytest.mark.cuda_isolated
    @pytest.mark.parametrize("again", range(3))
    def test_it(again):
        FILE.write_text(FILE.read_text() + 'more')
""")
def test_a_file_that_an_exit_handler_removes_is_there_for_every_test(run):
    run.assert_all_passed(3)
    assert "registers an exit handler that removes files" in run.output


def test_what_is_preloaded_is_as_if_each_rank_had_imported_it(project):
    project.write(
        "import numpy, random\nRNG = numpy.random.default_rng()\nrandom.seed(4)", "draws.py"
    )
    project.write("RANK = os.environ.get('RANK')", "reads.py")
    run = project.write(
        RANKED
        + """
import draws, random, reads

def test_it(process_group):
    assert len(set(gathered(draws.RNG.random()))) == 3 and len(set(gathered(random.random()))) == 1
    assert reads.RANK == str(process_group.rank)
"""
    ).run("-ocudarepro_preload=draws reads")
    run.assert_all_passed()
    assert "importing reads reads RANK, so it was not preloaded" in run.output


@source(f"""{RANKED}
if "RANK" in os.environ: dist.init_process_group("gloo")
def test_it(): assert gathered(1) == [1] * 3
""")
def test_a_group_made_on_import_works_on_the_plain_path(run):
    run.assert_all_passed()
    assert "makes a process group" in run.output


@source("""
    @pytest.fixture(scope="module")
    def patched():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: 0)
            patch.setattr(subprocess, "Popen", None)
            patch.setattr("socket.socket", None)
            yield

    def test_in_the_parent(patched): pass

    @pytest.mark.ranks(1, backend="gloo", timeout=1, env={"OTHER": "1"})
    def test_hangs(): time.sleep(60)
""")
def test_a_patch_in_the_parent_does_not_reach_the_plugin(run):
    assert run["test_hangs"].kind == "hang"


@pytest.mark.thorough
def test_the_collectors_are_few(project):
    source = """
        import os, psutil, pytest

        @pytest.mark.parametrize("_", [
            pytest.param(n, marks=pytest.mark.ranks(n, backend="gloo")) for n in (9, 10, 17)
        ])
        def test_ranks(_): pass

        def test_count():
            guardians = psutil.Process().children()
            collectors = [c for g in guardians for t in g.children() for c in t.children()]
            assert (len(guardians), len(collectors)) == (4, 16)
    """
    project.write(source, prelude="").run(env=TWO_HASH_SEEDS).assert_all_passed(4)


def test_a_seed_that_is_no_number_is_refused(project):
    project.write("import pytest\n@pytest.mark.cuda_isolated\ndef test_it(): pass", prelude="")
    run = project.run(env={"CUDAREPRO_SEED": "abc"})
    assert run.status == pytest.ExitCode.USAGE_ERROR and "CUDAREPRO_SEED: expected" in run.output
