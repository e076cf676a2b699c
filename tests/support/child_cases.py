"""Tests whose children fail. Each says what is to blame, at the line that is marked with its name.

`test_children.py` runs this file with --cuda-isolate.
"""

import concurrent.futures
import ctypes
import http.client
import multiprocessing
import os
import pathlib
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

FORK = multiprocessing.get_context("fork")
hangs = pytest.mark.cuda_isolated(timeout=4)
SERVER = os.path.join(os.path.dirname(__file__), "faulty_server.py")


def worker(rank, path, how):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=2)
    if rank == 1:
        assert how != "assert"  # spawned_assert
        if how == "segfault":
            ctypes.string_at(0)  # spawned_segfault
        time.sleep(1000)  # forked_hang
    dist.all_reduce(torch.ones(1))


def test_spawned_assert(tmp_path):
    mp.spawn(worker, args=(tmp_path / "store", "assert"), nprocs=2)


def test_spawned_segfault(tmp_path):
    mp.start_processes(worker, args=(tmp_path / "store", "segfault"), nprocs=2, start_method="fork")


@hangs
def test_forked_hang(tmp_path):
    mp.start_processes(worker, args=(tmp_path / "store", "hang"), nprocs=2, start_method="fork")


def fails():
    raise ValueError("no reward")  # exit_code, pool, queue


def test_exit_code():
    first, second = FORK.Process(target=fails), FORK.Process()
    first.start()
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
    second.start()  # which reaps the first
    second.join()
    assert first.exitcode == 0


def test_pool():
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as pool:
        pool.submit(fails).result()


@hangs
def test_queue():
    results = FORK.Queue()
    FORK.Process(target=fails).start()
    results.get()


def as_rank_one(path):
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=1, world_size=2)
    dist.barrier()
    raise KeyError("labels")  # test_is_rank_zero


def test_test_is_rank_zero(tmp_path):
    FORK.Process(target=as_rank_one, args=(tmp_path / "store",)).start()
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=2)
    dist.barrier()
    dist.all_reduce(torch.ones(1))


class Rows(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if (index, self.fault) == (1, "raise"):
            raise IndexError("no such shard")  # loader_raises
        if (index, self.fault) == (1, "segfault"):
            ctypes.string_at(0)  # loader_segfaults
        if (index, self.fault) == (1, "hang"):
            threading.Event().wait()  # loader_hangs, loader_of_a_rank
        return index


def load(fault):
    return list(torch.utils.data.DataLoader(Rows(fault), num_workers=2))


def test_loader_raises():
    load("raise")


def test_loader_segfaults():
    load("segfault")


@hangs
def test_loader_hangs():
    load("hang")


@pytest.mark.ranks(2, backend="gloo", timeout=4)
def test_loader_of_a_rank(process_group):
    load("hang" if process_group.rank == 1 else None)
    dist.barrier()


def ask(path, **options):
    server = subprocess.Popen([sys.executable, SERVER], stdout=subprocess.PIPE, **options)
    connection = http.client.HTTPConnection("127.0.0.1", int(server.stdout.readline()))
    connection.request("GET", path)
    return connection.getresponse().read()  # server_prints_and_exits


def test_server_segfaults():
    ask("/segfault", env={})


def test_server_prints_and_exits():
    ask("/exit")


@hangs
def test_server_hangs():
    ask("/hang")


def test_program_with_its_output_in_a_pipe():
    ours, theirs = socket.socketpair()
    script = "echo 'CUDA error: out of memory' >&2; exit 3"
    with theirs:
        subprocess.Popen(["sh", "-c", script], stdin=theirs, stderr=subprocess.PIPE)
    assert ours.recv(2) == b"ok"  # program_with_its_output_in_a_pipe


@hangs
def test_program_hangs():
    subprocess.run(["sleep", "1000"])  # program_hangs


@hangs
def test_inline_program_hangs():
    command = [sys.executable, "-c", "import time\ntime.sleep(1000)"]
    subprocess.Popen(command, stdout=subprocess.PIPE).stdout.read()  # inline_program_hangs


def test_own_failure_beside_a_childs():
    subprocess.run(["false"])
    assert 1 + 1 == 3  # own_failure_beside_a_childs


@hangs
def test_own_hang_beside_children():
    subprocess.Popen(["false"])
    FORK.Process(target=time.sleep, args=(1000,)).start()
    time.sleep(1000)  # own_hang_beside_children


def test_own_check_of_a_failed_commands_output():
    done = subprocess.run([sys.executable, SERVER, "--fail-to-start"], capture_output=True)
    assert b"usage:" in done.stderr  # own_check_of_a_failed_commands_output


def test_own_refused_connection_before_a_childs_error():
    FORK.Process(target=lambda: (time.sleep(0.5), fails())).start()
    socket.create_connection(("127.0.0.1", 1))  # own_refused_connection_before_a_childs_error


@hangs
def test_own_deadlock_beside_a_busy_child():
    FORK.Process(target=worker_that_beats, daemon=True).start()
    lock = threading.Lock()
    with lock, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: lock.acquire()).result()  # own_deadlock_beside_a_busy_child


def worker_that_beats():
    while True:
        time.sleep(0.1)


def test_a_shell_that_has_got_over_a_probe():
    script = f"{sys.executable} {SERVER} --fail-to-start || echo fallback; exit 2"
    subprocess.run(["sh", "-c", script], check=True)  # a_shell_that_has_got_over_a_probe


def waits_for_its_peer(path):
    dist.init_process_group("gloo", f"file://{path}", rank=0, world_size=2)  # no_peer_comes


@hangs
def test_no_peer_comes(tmp_path):
    child = FORK.Process(target=waits_for_its_peer, args=(tmp_path / "store",))
    child.start()
    child.join()


def test_passes_whatever_it_patches_or_pickles(monkeypatch):
    assert pickle.loads(pickle.dumps(os.kill)) is os.kill
    monkeypatch.setattr(pathlib.Path, "read_bytes", lambda _: None)
    monkeypatch.setattr(pathlib.Path, "open", lambda *_, **__: None)
    subprocess.run(["true"], check=True)


def test_the_second_of_two_commands():
    subprocess.run(["sh", "-c", "exit 4"])
    subprocess.run(["false"], check=True)  # the_second_of_two_commands


def test_a_server_that_the_test_has_killed():
    server = subprocess.Popen([sys.executable, SERVER], stdout=subprocess.PIPE)
    port = int(server.stdout.readline())
    server.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    socket.create_connection(("127.0.0.1", port))  # a_server_that_the_test_has_killed


def test_passes_although_children_fail():
    assert subprocess.run(["sh", "-c", "exit 4"]).returncode == 4
    assert subprocess.check_output(["env"], env={"A": "1"}) == b"A=1\n"
    with pytest.raises(RuntimeError, match=r"killed by signal|exited unexpectedly"):
        load("segfault")


def test_a_thousand_processes():
    for _ in range(900):
        subprocess.run(["false"])
    for _ in range(100):
        if os.fork() == 0:
            os._exit(1)
        os.wait()
    time.sleep(1)
    folder = os.environ["CUDAREPRO_CAPTURE"]
    assert len(os.listdir(folder)) < 3 * 70
    raise OSError("the end")  # a_thousand_processes


@pytest.mark.ranks(3, backend="gloo", timeout=4)
def test_ranks_in_two_worlds(shared_tmp_path):
    """Ranks 0 and 1 are trainers. Rank 2 is an engine, which shares a group with rank 0."""
    from weight_sync import shared_group

    place = int(os.environ["RANK"])
    role, rank, size = ("trainer", place, 2) if place < 2 else ("engine", 0, 1)
    dist.init_process_group("gloo", f"file://{shared_tmp_path}/{role}", rank=rank, world_size=size)
    if rank == 0:
        group = shared_group(shared_tmp_path / "weights", int(role == "engine"), 2)
        if role == "engine":
            time.sleep(1000)  # ranks_in_two_worlds
        dist.broadcast(torch.ones(4), 0, group=group)
    dist.barrier()


def test_job_prints(job, tmp_path):
    script = 'echo "$WORD in ${PWD##*/}"; echo more >&2'
    done = job.run(["sh", "-c", script], env={"WORD": "out"}, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, f"out in {tmp_path.name}\nmore\n")


def test_job_raises(job):
    job.run(["sh", "-c", f"python {SERVER} --fail-to-start; exit $?"])


def test_job_exits(job):
    job.run(["sh", "-c", "exit 3"])  # job_exits


def test_job_is_a_string(job):
    job.run("torchrun train.py")  # job_is_a_string


def test_job_does_not_exist(job):
    job.run(["no-such-launcher"])  # job_does_not_exist


@hangs
def test_job_never_makes_a_group(job):
    job.run([sys.executable, SERVER, "--hang-at-start"], stall=1)


def test_a_shell_swallows_a_ranks_code(job, tmp_path):
    (tmp_path / "rank.py").write_text(
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "os._exit(3)"
    )
    job.run(["sh", "-c", "python rank.py; true"], cwd=tmp_path)


def test_started_server_fails_unnoticed(job):
    server = job.start([sys.executable, SERVER, "--fail-to-start"])
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)


def test_job_prints_an_error_and_goes_on(job):
    code = "import sys\ntry: 1 / 0\nexcept Exception: sys.excepthook(*sys.exc_info())"
    assert "ZeroDivisionError" in job.run(["python", "-c", code]).stdout


def test_job_hides_a_commands_secret(job):
    code = (
        "import subprocess, sys\ntry: subprocess.run(['false', '--api-key', 'hunter' + '2'], check=True)"
        "\nexcept Exception: sys.exit(1)"
    )
    with pytest.raises(Exception, match="exit code 1"):
        job.run(["python", "-c", code])
    notes = b"".join(
        map(pathlib.Path.read_bytes, pathlib.Path(os.environ["CUDAREPRO_CAPTURE"]).glob("*.notes"))
    )
    assert b"--api-key" in notes and b"hunter2" not in notes


def test_started_servers_are_ended(job):
    job.start([sys.executable, SERVER])
    killed = job.start([sys.executable, SERVER])
    killed.kill()
    killed.wait()
