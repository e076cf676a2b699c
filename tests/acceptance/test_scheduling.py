"""`--gpus` on a simulated machine: pins and leases across real workers."""

import itertools
import json
import os
import socket
import subprocess
import sys

import pytest
from harness import wait_until
from machines import EIGHT_H100, ONE_4090, simulate

PRELUDE = "import json, os, signal, subprocess, sys, time, pytest\nfrom pathlib import Path\n"
CONFTEST = """
if "PYTEST_XDIST_WORKER" in os.environ and "guardian" not in " ".join(sys.orig_argv):
    with open("pins", "a") as file:
        print(os.environ["CUDA_VISIBLE_DEVICES"], file=file)
"""
MIXED_SUITE = """
def use(gpus, alone, seconds=0.1):
    assert os.environ["CUDA_VISIBLE_DEVICES"].split(",") == [str(gpu.index) for gpu in gpus]
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    start = time.time()
    time.sleep(seconds)
    with open("uses", "a") as file:
        print(json.dumps([start, time.time(), alone, [gpu.index for gpu in gpus]]), file=file)

def case(number):
    count = [1, 1, 2, 1, 4, 1, 2, 1, 1, 8][number % 10]
    alone = count > 1 or number % 4 == 0
    fate = {29: "crashes", 50: "kills its worker"}.get(number)
    return pytest.param(alone, fate, marks=pytest.mark.gpu(2 if number == 50 else count, alone=alone), id=str(number))

@pytest.mark.parametrize(("alone", "fate"), [case(number) for number in range(100)])
def test_it(gpus, alone, fate):
    use(gpus, alone)
    if fate == "crashes":
        os.abort()
    if fate == "kills its worker":
        os.kill(int(os.environ["WORKER_PID"]), signal.SIGKILL)
        while True:
            use(gpus, alone, 0.01)
"""


@pytest.mark.slow
def test_a_mixed_suite_on_eight_gpus(project):
    project.write(
        CONFTEST + "    os.environ['WORKER_PID'] = str(os.getpid())", "conftest.py", PRELUDE
    )
    run = project.write(MIXED_SUITE, prelude=PRELUDE).run(
        "--gpus=8", "-n", "auto", env=simulate(project, EIGHT_H100)
    )
    assert len(run.tests) == 100, run
    assert {name for name, outcome in run.outcomes.items() if outcome != "passed"} == {
        "test_it[29]",
        "test_it[50]",
    }
    assert "each worker sees one GPU" in run.output and "is waiting for 8 GPUs" in run.output

    pins = project.lines("pins")
    assert sorted(pins[:8]) == list("01234567")
    assert len(pins) == 9

    uses = [json.loads(line) for line in project.lines("uses")]
    at_once = [(a, b) for a, b in itertools.combinations(uses, 2) if a[0] < b[1] and b[0] < a[1]]
    assert at_once
    assert [(a, b) for a, b in at_once if (a[2] or b[2]) and set(a[3]) & set(b[3])] == []
    assert [path.name for path in project.locks.iterdir()] == ["mutex"]


@pytest.mark.slow
def test_a_replacement_worker_takes_its_predecessors_gpu(project):
    source = """
        @pytest.mark.parametrize("number", range(12))
        def test_it(number):
            if os.environ["PYTEST_XDIST_WORKER"] == "gw1":
                Path("lost").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
                os._exit(1)
            time.sleep(0.2)
    """
    project.write(CONFTEST, "conftest.py", PRELUDE).write(source, prelude=PRELUDE)
    project.run("--gpus", "2", "-n2", env=simulate(project, EIGHT_H100))
    assert project.lines("pins")[2:] == project.lines("lost") == ["1"]


@pytest.mark.slow
def test_a_test_with_an_order_of_its_own_gets_uuids(project):
    source = """
        @pytest.mark.cuda_isolated(env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
        def test_it(gpus):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == gpus[0].uuid
    """
    project.write(source, prelude=PRELUDE).run(
        env=simulate(project, EIGHT_H100)
    ).assert_all_passed()


HOLDER = """
@pytest.mark.gpu(alone=True)
def test_it():
    Path(os.environ["NAME"]).touch()
    while not Path("release").exists():
        time.sleep(0.02)
"""


def test_concurrent_runs_honour_each_others_leases(project):
    project.write(HOLDER, prelude=PRELUDE)
    first = project.start(env=simulate(project, ONE_4090, NAME="first"))
    wait_until((project.folder / "first").exists)
    second = project.start("--gpus=1", env=simulate(project, ONE_4090, NAME="second"))
    assert any(b"is waiting for 1 GPU" in line for line in second.stdout)
    assert not (project.folder / "second").exists()
    first.kill()
    first.communicate()
    wait_until((project.folder / "second").exists)
    (project.folder / "release").touch()
    assert project.finish(second).status == 0


@pytest.mark.slow
def test_a_nested_pytest_inherits_its_tests_lease(project):
    project.write("@pytest.mark.gpu(2)\ndef test_inner(gpus): pass", "inner.py", PRELUDE)
    source = """
        @pytest.mark.gpu(2)
        @pytest.mark.cuda_isolated(timeout=120)
        def test_outer():
            inner = subprocess.run([sys.executable, "-m", "pytest", "inner.py", "--gpus=all"], capture_output=True)
            assert b"GPUs: 2 (" in inner.stdout and b"1 passed" in inner.stdout
    """
    project.write(source, prelude=PRELUDE).run(
        "--gpus=4", env=simulate(project, EIGHT_H100)
    ).assert_all_passed()


@pytest.mark.slow
def test_a_socket_worker_uses_the_gpus_of_its_own_host(project):
    project.write("@pytest.mark.gpu(4)\ndef test_it(gpus): assert len(gpus) == 4", prelude=PRELUDE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serve = (
            "import socket, execnet.script.socketserver as s; from execnet.gateway_base import get_execmodel;"
            f"s.execmodel = get_execmodel('thread'); s.startserver(socket.socket(fileno={listener.fileno()}))"
        )
        server = subprocess.Popen(
            [sys.executable, "-c", serve],
            cwd=project.folder,
            env=project.environ(**simulate(project, EIGHT_H100)),
            pass_fds=[listener.fileno()],
            stdout=subprocess.DEVNULL,
        )
        try:
            address = f"socket=127.0.0.1:{listener.getsockname()[1]}//chdir={project.folder}"
            process = project.start("--gpus=8", "-d", "--tx", address)
            process.wait(120)
        finally:
            server.kill()
            server.wait()
    project.finish(process).assert_all_passed(1)


def test_a_lock_folder_of_another_user_is_refused(project):
    folder = "/"
    if os.getuid() == 0:
        (folder := project.folder / "theirs").mkdir()
        os.chown(folder, 12345, 12345)
    run = project.run("--gpus=1", env=simulate(project, ONE_4090, CUDAREPRO_LOCK_DIR=folder))
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "is owned by another user; set CUDAREPRO_LOCK_DIR" in run.output
