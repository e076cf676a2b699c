"""Real jobs under `cudarepro capture`, and the tests that are made of them."""

import os
import re
import resource
import shutil
import signal
import sys

import pytest
from agents import free_port
from captures import answer, capture, finish, start, triage
from harness import ROOT, torch_is

JOB = ROOT / "tests/support/training_job.py"
slow = pytest.mark.slow


def line(marker):
    lines = JOB.read_text().splitlines()
    [number] = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {marker}")]
    return f"train.py:{number}"


def training(project, fault):
    shutil.copy(JOB, project.folder / "train.py")
    return ["-o", "run", "--", sys.executable, "train.py", fault]


def replayed(project, *args):
    result = project.cli("new", *args, "--capture", "run")
    text = (project.folder / result.stdout.strip()).read_text()
    assert "was reproduced in" in result.stderr and "its control passed" in result.stderr
    assert text.count("\n") <= 45 and "will go on failing" in " ".join(text.split())
    return result, text


@slow
def test_from_a_bad_index_to_a_test_that_keeps_it(project):
    result = capture(project, "--ops", *training(project, "index"))
    assert result.returncode == 1 and result.stdout == "step 0\nstep 1\nstep 2\nstep 3\n"
    assert answer(report := triage(project, "run")) == (
        "exception",
        1,
        "aten.embedding",
        line("index"),
    )
    assert report["capture"]["odd_values"][0].endswith("to 50 at [2, 3]")
    made, text = replayed(project, "https://me:hunter2@bugs.example/7")
    assert made.stdout == "repros/local/test_embedding_exception.py\n"
    assert "holds values from the job's data" in made.stderr and "hunter2" not in text
    assert "torch.ones(50, 1)" in text and "torch.tensor([[50]])" in text
    run = project.run("repros")
    assert run.status == 0 and run["test_replay"].verdict == "reproduced"
    assert "bugs.example/7" in project.cli("list").stdout
    again = project.cli("new", "--capture", "run")
    assert again.returncode == 2 and "already exists" in again.stderr


@slow
def test_from_a_segfault_to_a_test(project):
    capture(project, "--ops", *training(project, "freed"))
    assert answer(triage(project, "run")) == ("crash", 1, "aten.sub", line("freed"))
    made, text = replayed(project, "https://github.com/pytorch/pytorch/issues/7")
    assert made.stdout == "repros/pytorch/test_7_sub_crash.py\n"
    assert "resize_(0)" in text and "holds values" not in made.stderr


@slow
def test_a_collective_that_has_raised_is_replayed(project):
    job = """
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(8, 8, dtype=torch.float8_e5m2))
    """
    capture(project.write(job, "job.py"), "-o", "run", "--", sys.executable, "job.py")
    made = project.cli("new", "--capture", "run")
    assert "was reproduced in 5 runs of 5" in made.stderr
    text = (project.folder / made.stdout.strip()).read_text()
    assert "dist.all_reduce(torch.ones(1, dtype=torch.float8_e5m2))" in text


@slow
def test_a_view_is_recorded_only_if_it_raises(project):
    project.write("import torch\ntorch.ones(2, 3).t().t()\ntorch.ones(6).view(4)", "job.py", "")
    capture(project, "--ops", "-o", "run", "--", sys.executable, "job.py")
    assert answer(triage(project, "run"))[2:] == ("aten.view", "job.py:3")
    [ops] = (path.read_bytes() for path in project.folder.glob("run/*/*.ops"))
    assert b'"aten.ones"' in ops and b'"aten.t"' not in ops


@slow
def test_from_an_abort_to_the_rank_that_differs(project):
    capture(project, *training(project, "uneven"))
    assert answer(triage(project, "run")) == ("crash", 1, "all_gather", line("gather"))


def test_by_default_no_value_is_recorded_so_no_op_is_replayed(project):
    variables = {"NCCL_ALGO": "Ring", "NCCL_NOTE": "hunter2"}
    result = capture(project, *training(project, "everywhere"), env=variables)
    assert f"exception in {line('index')}\n" in result.stderr
    report = triage(project, "run")
    assert report["call"] is None and report["versions"]["torch"]
    assert (report["variables"]["NCCL_ALGO"], report["variables"]["NCCL_NOTE"]) == ("Ring", None)
    kept = b"".join(path.read_bytes() for path in project.folder.glob("run/*/*"))
    assert b"all_gather" in kept and b'"values"' not in kept and b"hunter2" not in kept
    made = project.cli("new", "--capture", "run")
    assert made.returncode == 0 and "cudarepro capture --ops -- python" in made.stderr
    text = (project.folder / made.stdout.strip()).read_text()
    assert '"train.py", os.environ["JOB_ARGUMENT_2"]]' in text and "JOB_ARGUMENT_2" in made.stderr
    assert 'env={"NCCL_ALGO": "Ring"}' in text and "hunter2" not in text


@slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("killed", ("crash", 1, None, None)),
        ("raises-exit", ("crash", 1, None, line("raises-exit"))),
        ("leaves", ("peer-lost", 1, None, None)),
        pytest.param(
            "timeout",
            ("collective-timeout", 1, "all_gather", line("gather")),
            marks=pytest.mark.skipif(not torch_is(">=2.9"), reason="needs set_timeout"),
        ),
    ],
)
def test_the_rank_that_says_nothing_is_blamed(project, fault, expected):
    assert capture(project, *training(project, fault)).returncode == 1
    assert answer(triage(project, "run")) == expected


@slow
def test_a_quiet_job_while_it_lasts_and_after_ctrl_c(project):
    process = start(project, *training(project, "stuck"))
    try:
        while process.stdout.readline() not in ("step 3\n", ""):
            pass
        while not (live := triage(project, "run"))["capture"]["quiet_seconds"]:
            assert process.poll() is None
    finally:
        os.killpg(process.pid, signal.SIGINT)
    assert finish(project, process).returncode == -signal.SIGINT
    after = triage(project, "run")
    assert (live["kind"], after["kind"]) == (None, "stopped")
    for report in (live, after):
        assert report["capture"]["waits"] == [{"ranks": [0, 2], "for": [1]}]
        assert {"ranks": [1], "state": f"still running at {line('stuck')}"} in report["capture"][
            "states"
        ]
    assert live["capture"]["state"] == "the job is still running"


@slow
def test_two_hosts_under_torchrun_share_a_folder_and_a_stall(project):
    *start_of_job, _, script, fault = training(project, "stuck")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    hosts = [
        start(project, "--stall=15", *start_of_job, *torchrun, f"--node-rank={node}", script, fault)
        for node in range(2)
    ]
    hosts[0].communicate(timeout=300)
    assert [finish(project, hosts[1]).returncode, hosts[0].returncode] == [124, 124]
    assert answer(triage(project, "run")) == ("hang", 1, None, line("stuck"))


@slow
def test_a_full_folder_gives_one_warning_and_the_job_goes_on(project):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = capture(project, "--ops", *training(project, "none"), preexec_fn=fill)
    assert result.returncode == 0 and "step 3" in result.stdout
    assert result.stderr.count("cudarepro: warning: recording is off") == 1


HEALTHY = """
    import copy, threading
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    def losses(model, forward):
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(torch.randn(8, 8), 4, num_workers=1):
            (loss := forward(batch).square().mean()).backward()
            optimizer.step()
            yield loss.item().hex()

    def train(rank):
        dist.init_process_group("gloo", f"file://{Path(sys.argv[1]).absolute()}", rank=rank, world_size=2)
        torch.manual_seed(0)
        mesh, graphs = init_device_mesh("cpu", (2,)), []
        seen = [*losses(ddp := nn.parallel.DistributedDataParallel(nn.Linear(8, 8)), ddp)]
        seen += losses(sharded := fully_shard(nn.Linear(8, 8), mesh=mesh), sharded)
        backend = lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph
        seen += losses(plain := nn.Linear(8, 8), torch.compile(plain, backend=backend, fullgraph=True))

        @torch.compile(backend=backend)
        def with_a_collective(values):
            dist.all_reduce(values := values.sin())
            dist.barrier()  # which breaks the graph
            return values.cos()

        seen.append(with_a_collective(torch.ones(2)).tolist())
        spread = distribute_tensor(torch.randn(4, 4), mesh, [Shard(0)])
        seen.append((spread @ spread).full_tensor().tolist())
        pinv = lambda: seen.append(torch.linalg.pinv(torch.randn(3, 3, dtype=torch.cfloat)).tolist())
        (thread := threading.Thread(target=pinv)).start()
        thread.join()
        seen.append(copy.deepcopy(plain).weight.data.tolist())
        seen.append(nn.LazyLinear(1)(torch.ones(2)).item())
        with pytest.raises(IndexError):
            torch.ones(2)[torch.tensor([2])]
        dist.all_gather_object(everything := [None, None], (seen, graphs))
        if rank == 0:
            print(everything)

    import torch._dynamo
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@slow
@pytest.mark.skipif(not torch_is(">=2.8"), reason="FSDP2 on the CPU, and compiling under a mode")
def test_a_healthy_job_is_the_same_to_the_bit(project):
    project.write(HEALTHY, "train.py")
    ways = {
        "alone": ["--", "env", "-u", "PYTHONPATH", "-u", "CUDAREPRO_CAPTURE"],
        "default": ["--"],
        "ops": ["--ops", "--"],
    }
    results = {
        name: capture(project, "-o", name, *options, sys.executable, "train.py", f"store-{name}")
        for name, options in ways.items()
    }
    assert [each.returncode for each in results.values()] == [0] * 3, results
    assert results["alone"].stdout == results["default"].stdout == results["ops"].stdout != ""
    assert not list(project.folder.glob("alone/*/*.notes"))
    for name in ("default", "ops"):
        assert "warning: recording" not in results[name].stderr
        assert triage(project, name)["kind"] is None
        # The launcher and the two ranks, and none of the loaders' workers.
        assert len(list(project.folder.glob(f"{name}/*/*.notes"))) == 3
        calls = next(project.folder.glob(f"{name}/*/*.calls")).read_text()
        assert {"all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"} <= set(
            re.findall(r"\w+", calls)
        )
    assert "aten.linalg_pinv" in "".join(
        path.read_text() for path in project.folder.glob("ops/*/*.ops")
    )
