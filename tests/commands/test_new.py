import ast
import re

import dumps
import pytest
from logs import PEER

from pytest_cudarepro._catalogue import source
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._writing import addresses, scaffold

URL = "https://github.com/sgl-project/sglang/issues/6246"
OF_TORCH = "https://github.com/pytorch/pytorch/issues/7"
NCCL_LOG = """\
export NCCL_DEBUG=INFO NCCL_CUMEM_ENABLE=0 TORCH_HUB_TOKEN=hunter2 CUDA_VISIBLE_DEVICES=3,4
node0:41:52 [0] transport/p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'
[rank0]: torch.distributed.DistBackendError: NCCL error in: x.hpp:268, unhandled cuda error
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
"""


def new(project, log=None, *args, url=URL):
    (project.folder / "report.log").write_text(log or "")
    return project.cli("new", url, *(["--log=report.log"] if log else []), *args)


def plan_of(project):
    [file], problems = source.read_folder(project.folder / "repros")
    assert not problems and file.tests["test_workaround"].control
    return file.tests["test_trigger"]


def test_an_nccl_report(project):
    assert new(project, NCCL_LOG).stdout == "repros/sglang/test_6246_invalid_argument.py\n"
    plan = plan_of(project)
    assert (plan.backend, plan.rank_spec.envs) == ("nccl", ((("NCCL_CUMEM_ENABLE", "0"),),) * 2)
    assert (plan.bug.url, plan.bug.expect[0].value, plan.bug.cause) == (
        URL,
        "invalid-argument",
        "hypothesis",
    )
    assert re.search(plan.bug.match, "Cuda failure 1 'invalid argument'")


@pytest.mark.parametrize(
    ("log", "kind", "backend", "gpus"),
    [
        ("RuntimeError: CUDA error: misaligned address", "misaligned-address", None, 1),
        ("[rank3]: RuntimeError: CUDA error: misaligned address", "misaligned-address", "nccl", 4),
        ("[rank0]: Timed out waiting 2000ms for recv operation to complete", None, "gloo", 0),
        (
            "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)",
            None,
            "nccl",
            2,
        ),
        ("Fatal Python error: Segmentation fault", "crash", None, 0),
        ("[rank1]: ValueError: size 12 is odd in /home/someone/x.py", "exception", "gloo", 0),
        ("all is well", None, "gloo", 0),
        ("failed (exitcode: 1) local_rank: 1 (pid: 4)", None, "gloo", 0),
        ("Not all ranks joining collective\nworld size: 4", "hang", "nccl", 4),
        ("Opening GPU coredump: core.7", "hang", None, 1),
        ("Received 15 death signal, shutting down workers", None, None, 0),
        (
            "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)\n"
            "Not all ranks joining collective, sequence number: 4\nmissing ranks: {1}",
            "hang",
            "nccl",
            2,
        ),
    ],
)
def test_markers_follow_the_log(project, log, kind, backend, gpus):
    made = new(project, log)
    plan = plan_of(project)
    assert plan.bug.expect == ((Kind(kind),) if kind else ())
    assert (plan.backend, plan.gpu.count if plan.gpu else 0) == (backend, gpus)
    assert ("`expect` is left for you to fill in" in made.stderr) == (kind is None)
    assert "someone" not in (plan.bug.match or "")


@pytest.mark.parametrize(
    ("before", "ranks"),
    [
        ("", 3),
        ("[rank5]: step 1", 6),
        ("torchrun --nnodes 2 --nproc-per-node 8 a.py", 16),
        ("using world size: 512", 64),
    ],
)
def test_the_world_and_the_message_follow_the_log(project, before, ranks):
    made = new(project, f"{before}\n[rank2]: IndexError: no such row\n[rank0]: {PEER}")
    plan = plan_of(project)
    assert (plan.rank_spec.ranks, plan.bug.match) == (ranks, "no such row")
    text = (project.folder / made.stdout.strip()).read_text()
    assert ("# The job had 512 ranks" in text) == (ranks == 64)


@pytest.mark.parametrize(
    ("message", "match"),
    [
        ("AttributeError: 'NoneType' object has no attribute 'x'", r"\S+ object has no attribute \S+"),
        ("RuntimeError: mat1 and mat2 differ (3x4 and 5x6). Why?", r"mat\d+ and mat\d+ differ \(\d+x\d+ and \d+x\d+\)"),
        ("OSError: [Errno 2] No such file: '/home/someone/x'", r"\[Errno \d+\] No such file"),
        ("worker-7 step 100: CUDA error: misaligned address", "CUDA error: misaligned address"),
        ("It dies with `CUDA error: misaligned address` on some GPUs", "CUDA error: misaligned address"),
        ("**RuntimeError: the heads are uneven**", "the heads are uneven"),
        ("ValueError: the size of `heads` is odd", r"the size of \S+ is odd"),
        ("NVRM: Xid (PCI:0:3b): 13, Out Of Range Address", None),
    ],
)  # fmt: skip
def test_the_match_has_the_words_that_will_recur(tmp_path, message, match):
    address, job = (
        addresses.parse_url(URL),
        scaffold.LoggedJob(ranks=0, uses_nccl=False, variables={}),
    )
    scaffold.write(tmp_path, address, None, Failure(Kind.EXCEPTION, None, message=message), job)
    [file], _ = source.read_folder(tmp_path)
    assert file.tests["test_trigger"].bug.match == match


@pytest.mark.parametrize(
    ("error", "match"),
    [
        ("ValueError: Invalid token hf_AbCdEfGh1234 for user alice", "Invalid token"),
        ("ValueError: the hub refused hf_AbCdEfGh1234 of alice", "the hub refused"),
        ("ValueError: wrong password for alice: opensesame", "wrong password"),
        ("ValueError: no such user alice", "no such user"),
        ("ValueError: cannot use hunter2 or OpenSesame here", r"cannot use \S+ or \S+ here"),
        ("ValueError: cannot use swordfish here", "cannot use"),
        ("ValueError: cannot use marlin here", "cannot use"),
        ("hub.InvalidTokenError: opensesame", "InvalidTokenError"),
        ("KeyError: 'AbCdEf12'", "KeyError"),
        ("KeyError: 'swordfish'", "KeyError"),
        ("KeyError: 'labels'", "KeyError: 'labels'"),
        ("RuntimeError: number of tokens exceeds capacity", "number of tokens exceeds capacity"),
    ],
)
def test_no_secret_becomes_a_part_of_the_match(project, error, match):
    project.write(f"export TORCH_HUB_TOKEN=marlin\n[rank0]: {error}\n", "report.log")
    project.cli("new", URL, "--log=report.log", env={"HUB_LOGIN": "bob:swordfish"})
    assert plan_of(project).bug.match == match and re.search(match, error)


def test_an_unfinished_scaffold_neither_passes_nor_reproduces(project):
    new(project, "NotImplementedError: unfinished scaffold: write the trigger", url=OF_TORCH)
    run = project.run("repros")
    assert (run["test_trigger"].verdict, set(run.outcomes.values())) == (
        "different-failure",
        {"failed"},
    )


@pytest.mark.slow
def test_a_scaffold_without_a_kind_runs_and_names_the_kind_to_fill_in(project):
    made = new(project, f"[rank0]: {PEER}", url=OF_TORCH)
    path = project.folder / made.stdout.strip()
    text = path.read_text().replace("timeout=20", "timeout=2")
    assert "TODO: fill in `expect`" in text
    trigger = "if process_group.rank == 0: process_group.group.barrier().wait()"
    text = re.sub(r"raise .*trigger.*", trigger, text)
    path.write_text(text)
    run = project.run("repros", "-ktest_trigger")
    assert run["test_trigger"].verdict == "different-failure"
    assert "fill in `expect`" in run.output
    path.write_text(text.replace("expect=None", 'expect="hang"'))
    assert project.run("repros", "-ktest_trigger")["test_trigger"].verdict == "reproduced"


def test_dumps_give_a_hang_and_the_size_of_the_world(project):
    dumps.write(project.folder / "dumps", ["barrier?", "", "barrier?"])
    project.cli("new", URL, "--log=dumps")
    plan = plan_of(project)
    assert (plan.bug.expect, plan.rank_spec.ranks) == ((Kind.HANG,), 3)


@pytest.mark.parametrize(
    ("repository", "library", "is_missing"),
    [
        ("pytest-dev/pytest-xdist", "pytest_xdist", False),
        ("widgets/Not-Installed", "not_installed", True),
        ("pytorch/pytorch", "torch", False),
        ("odd/3d.lib", None, False),
    ],
)
def test_the_library_that_the_address_names(project, repository, library, is_missing):
    made = new(project, url=f"https://github.com/{repository}/issues/1")
    text = (project.folder / made.stdout.strip()).read_text()
    assert re.findall(r"pytest.mark.versions\((\w+)=", text) == ([library] if library else [])
    assert plan_of(project).bug.expect == () and ("not installed" in made.stderr) == is_missing


def test_it_never_overwrites(project):
    path = project.folder / new(project).stdout.strip()
    path.write_text("mine")
    for log in (None, NCCL_LOG):
        again = new(project, log)
        assert again.returncode == 2 and "already exists" in again.stderr
    assert [file.read_text() for file in path.parent.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    "url",
    [
        "https://github.com/pytorch/pytorch",
        "https://github.com/pytorch/pytorch/issues/",
        "https://example.com/a/b/issues/1",
        "https://github.com/a/../issues/1",
        "https://github.com/../../x/issues/1",
        'https://github.com/a/b/issues/1"); import os #',
        "https://github.com/a/b/issues/1\nimport os",
        "https://github.com/a/b\\/issues/1",
    ],
)
def test_a_wrong_address(project, url):
    result = new(project, url=url)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert (
        "is not an issue or pull request" in result.stderr
        and not (project.folder / "repros").exists()
    )


@pytest.mark.parametrize(
    "text",
    ['"""\nimport os\n"""', 'a", x=print(1), y="', "ends in \\", "{0} ' \\N{x} (", "../../x"],
)
def test_text_stays_text(project, text):
    result = new(project, f"export NCCL_ALGO={text}\nValueError: bad {text}", "--name", text)
    path = project.folder / result.stdout.strip()
    assert path.parent == project.folder / "repros/sglang" and path.stem.isidentifier()
    calls = {
        ast.unparse(node.func)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
    }
    markers = {f"pytest.mark.{name}" for name in ("cuda_isolated", "versions", "repro")}
    assert calls == {*markers, "NotImplementedError"}
    assert re.search(plan_of(project).bug.match, f"bad {text}")
