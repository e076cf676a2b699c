"""One test over several hosts, for which torchrun agents on loopback stand."""

import re
import sys

import pytest
from agents import Agents
from harness import beside, thorough
from sanitizer_logs import install, overrun

pytestmark = pytest.mark.slow

TESTS = """
four = pytest.mark.ranks(4, backend="gloo", hosts=2, timeout=60)
HOST = int(os.environ["HOST"])

@four
def test_passes(process_group):
    hosts = [None] * 4
    dist.all_gather_object(hosts, (HOST, os.environ["GROUP_RANK"], os.environ["LOCAL_RANK"]))
    assert hosts == [(0, "0", "0"), (0, "0", "1"), (1, "1", "0"), (1, "1", "1")]
    print("hello from", process_group.rank)

@four
def test_killed(process_group):
    dist.barrier()
    if process_group.rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(torch.ones(1))

@pytest.mark.ranks(4, backend="gloo", hosts=2, timeout=3)
def test_hangs(process_group):
    if process_group.rank == 2:
        time.sleep(600)  # here
    dist.all_reduce(torch.ones(1))

@four
def test_passes_again():
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    assert total == 4

@four
def test_raises(process_group):
    assert process_group.rank != 2, "only here"
    dist.barrier()

@four
def test_skips(process_group):
    if HOST == 1:
        pytest.skip("not on this host")
    dist.barrier()

@four
@pytest.mark.versions(torch=">=99" if HOST == 1 else ">=1")
def test_one_host_lacks_something():
    assert False

@four
@pytest.mark.repro("https://github.com/pytorch/pytorch/issues/1", expect="crash")
def test_repro(process_group):
    if process_group.rank == 2:
        ctypes.string_at(0)
    dist.barrier()

@pytest.mark.ranks(4, backend="gloo", hosts=2, may_die=(3,))
def test_survives(process_group):
    dist.barrier()
    if process_group.rank == 3:
        time.sleep(0.2)
        os._exit(3)

@four
@pytest.mark.sanitize("collectives", ignore="another.py")
def test_another_type(process_group):
    dist.all_reduce(torch.ones(2, dtype=torch.int32 if process_group.rank == 3 else torch.float32))

@four
@pytest.mark.parametrize("value", [HOST], ids=["same"])
def test_other_values(value):
    pass

@pytest.mark.ranks(3, backend="gloo", hosts=3)
def test_needs_three():
    assert False

@pytest.mark.ranks(2, backend="gloo")
def test_on_each_host(process_group):
    assert HOST == 0

def test_unmarked():
    assert os.environ["RANK"] == str(HOST)
"""
ON_ALL = """
@pytest.mark.ranks(2, backend="gloo", hosts=2)
def test_first(process_group):
    dist.barrier()
    {}
    dist.barrier()

@pytest.mark.ranks(2, backend="gloo", hosts=2)
def test_second(process_group):
    dist.barrier()
"""


@pytest.fixture(scope="module")
def runs(new_project):
    return Agents(new_project().write(TESTS)).run()


@pytest.mark.parametrize(
    "name, outcome, kind, rank, text",
    [
        ("test_passes", "passed", None, None, ""),
        ("test_killed", "failed", "crash", 3, "SIGKILL"),
        ("test_hangs", "failed", "hang", 2, r"rank 2.*test_it.py:2\d"),
        ("test_passes_again", "passed", None, None, ""),
        ("test_raises", "failed", "wrong-result", 2, "only here"),
        ("test_skips", "skipped", None, None, "not on this host"),
        ("test_one_host_lacks_something", "skipped", None, None, r"torch>=99.*\(on host 1\)"),
        ("test_repro", "xfailed", "crash", 2, "reproduced"),
        ("test_another_type", "failed", "wrong-result", 3, "differ in the dtype of all_reduce #1"),
        ("test_survives", "passed", None, None, ""),
        ("test_other_values[same]", "error", None, None, "the parameter value differs"),
        ("test_needs_three", "skipped", None, None, "needs 3 hosts; found 2"),
    ],
)
def test_each_host_reports_the_same(runs, name, outcome, kind, rank, text):
    first, second = (run[name] for run in runs)
    assert (first.outcome, first.kind, first.rank) == (outcome, kind, rank), runs[0].output
    assert re.search(text, first.text), first.text
    assert (second.outcome, second.properties) == (outcome, first.properties)
    assert second.text == first.text


def test_output_and_stacks_cross_hosts(runs):
    for run in runs:
        assert "hello from 3" in run["test_passes"].output
        assert re.search(r"ranks 0, 1, 3 wait in all_reduce", run["test_hangs"].text)
        assert "variables that differ" not in run["test_hangs"].text


def test_other_tests_run_on_each_host(runs):
    assert [run["test_on_each_host"].outcome for run in runs] == ["passed", "failed"]
    assert [run["test_unmarked"].outcome for run in runs] == ["passed", "passed"]
    assert [run.status for run in runs] == [1, 1]


def test_without_torchrun_it_is_a_lack_of_hardware(project):
    project.write(
        """
        from hypothesis import given, strategies

        @pytest.mark.ranks(4, backend="gloo", hosts=2)
        def test_it(): pass

        @pytest.mark.ranks(3, backend="gloo", hosts=2)
        def test_uneven(): pass

        @pytest.mark.ranks(2, backend="gloo", hosts=2)
        @given(strategies.none())
        def test_swept(value): pass
        """
    )
    run = project.run("--strict-hardware")
    assert run.outcomes == {"test_it": "failed", "test_uneven": "error", "test_swept": "error"}
    assert "needs 2 hosts; found 1 (pytest was not started by torchrun)" in run["test_it"].text
    assert "divide" in run["test_uneven"].text
    assert "cannot be used with @given" in run["test_swept"].text


def test_only_the_first_pytest_of_a_host_runs_marked_tests(project):
    project.write(
        """
        import atexit

        def test_unmarked():
            dist.init_process_group("gloo")
            atexit.register(dist.destroy_process_group)  # or a thread of gloo may abort the exit
            dist.all_reduce(total := torch.ones(1))
            assert total == 2

        @pytest.mark.ranks(3, backend="gloo")
        def test_marked():
            dist.init_process_group("gloo")
            assert dist.get_world_size() == 3
        """
    )
    first, second = Agents(project, hosts=1, each=2).run()
    first.assert_all_passed(2)
    assert second.outcomes == {"test_unmarked": "passed", "test_marked": "skipped"}
    assert "in the pytest of local rank 0; this one has local rank 1" in second["test_marked"].text


@beside("pytest_randomly")
@pytest.mark.thorough
def test_all_report_and_exit_alike_whatever_their_order(project):
    project.write(
        """
        @pytest.mark.parametrize("number", range(5))
        @pytest.mark.ranks(2, backend="gloo", hosts=2)
        def test_both(process_group, number):
            dist.all_reduce(total := torch.tensor(number))
            assert total == 2 * number

        def test_unmarked():
            assert os.environ["RANK"] != "3"
        """
    )
    agents = Agents(project, each=2)
    for seed in (1, 2):
        agents.start(f"--randomly-seed={seed}", plugins=["randomly"])
    runs = agents.finish()
    assert [run.status for run in runs] == [1] * 4
    for run in runs:
        assert [run[f"test_both[{n}]"].outcome for n in range(5)] == ["passed"] * 5
    assert "the exit code is 1, as for another pytest of this job" in runs[0].output


@pytest.mark.thorough
def test_the_sanitizer_of_another_host_is_heard(project):
    finding = f"Path(os.environ['SANITIZER_FINDINGS']).write_text({overrun(4)!r})"
    project.write(ON_ALL.format(f"if process_group.rank == 1: {finding}"))
    env = {"CUDAREPRO_SANITIZER": install(project.folder / "tool")}
    for run in Agents(project).run("--sanitize=memcheck", env=env):
        assert run.outcomes == {"test_first": "failed", "test_second": "passed"}, run.output
        assert (run["test_first"].kind, run["test_first"].rank) == ("sanitizer-finding", 1)
        assert "fill.cu:12" in run["test_first"].text


class TestBadInput:
    SOON = "-ocudarepro_host_timeout=10"

    def test_different_tests(self, project):
        project.write(ON_ALL.format("pass"))
        for run in Agents(project).start().start("-k", "first").finish():
            assert (run.status, run.tests) == (pytest.ExitCode.USAGE_ERROR, {})
            assert run.output.count("only host 0 has test_it.py::test_second") == 1

    @pytest.mark.parametrize("absent", [thorough(0), 1])
    def test_a_host_never_arrives(self, project, absent):
        agents = Agents(project.write(ON_ALL.format("pass")))
        # It leaves with an error, or its agent would wait minutes for the other.
        waits = (
            "import os, time\nwhile not os.path.exists('outcomes%d.status'): time.sleep(0.1)\n1/0"
        )
        for host in range(2):
            program = ["--no-python", sys.executable, "-c", waits % (1 - host)]
            agents.start(self.SOON, program=program if host == absent else None)
        run = agents.finish()[1 - absent]
        assert run.status == pytest.ExitCode.USAGE_ERROR
        assert run.output.count(f"pytest on host {absent} did not arrive within 10 s") == 1

    @pytest.mark.parametrize(
        "killed, message",
        [
            (1, "lost host 1, from which nothing was heard for 10 s"),
            thorough(0, "lost torchrun's store"),
        ],
    )
    def test_a_host_is_killed(self, project, killed, message):
        project.write(
            "os.environ.setdefault('OF_HOST', f'{os.getppid()} {os.getpid()}')", "conftest.py"
        )
        kill = "[os.kill(int(pid), 9) for pid in os.environ['OF_HOST'].split()]; time.sleep(60)"
        project.write(ON_ALL.format(f"if process_group.rank == {killed}: {kill}"))
        run = Agents(project).run(self.SOON)[1 - killed]
        assert (run.status, run.outcomes) == (1, {"test_first": "error"}), run.output
        assert message in run["test_first"].text

    @pytest.mark.parametrize("box", ["1>0", thorough("0>1")])
    def test_a_malformed_message(self, project, box):
        store = "dist.TCPStore('127.0.0.1', int(os.environ['MASTER_PORT']))"
        keys = f"[f'cudarepro/0/1/{box}/{{n}}' for n in range(500)]"
        scribble = f"{store}.multi_set({keys}, ['[1, '] * 500); time.sleep(60)"
        project.write(ON_ALL.format(f"if process_group.rank == 0: {scribble}"))
        for run in Agents(project).run(self.SOON):
            assert (run.status, run.outcomes) == (1, {"test_first": "error"}), run.output
            assert f"malformed message in the name of host {box[0]}" in run["test_first"].text

    @pytest.mark.thorough
    def test_a_host_ends_its_run_early(self, project):
        early = "def test_early():\n    assert os.environ['HOST'] == '0'\n"
        first, second = Agents(project.write(early + ON_ALL.format("pass"))).run("-x")
        assert first.outcomes == {"test_early": "passed", "test_first": "error"}
        assert "pytest on host 1 has ended its run early" in first["test_first"].text
        assert (first.status, second.status) == (1, 1)
