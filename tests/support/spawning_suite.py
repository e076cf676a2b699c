"""Tests that use `torch.multiprocessing.spawn`. Each must end alike with and without adoption.

The name of a test says how: it passes unless it has `fails` in its name, and is adopted unless it
has `left`. A comment with a test's name marks the line that its report must name.
"""

import atexit
import ctypes
import os
import socket
import sys
import threading
import time
import unittest
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.multiprocessing import spawn, start_processes

ON_IMPORT = os.environ.get("READ_ON_IMPORT")
CONTEXT = mp.get_context("spawn")
changed_in_the_parent = []


def join(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)


def touch(rank, file):
    Path(file).touch()


def reduce_on_own_port(rank, total):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.all_reduce(value := torch.tensor(rank + 1))
    total[rank] = value
    dist.destroy_process_group()


def test_own_port_and_shared_tensor(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("MASTER_PORT", str(probe.getsockname()[1]))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    total = torch.zeros(2)
    assert spawn(reduce_on_own_port, (total,), nprocs=2) is None
    assert total.tolist() == [3, 3]


def use_shared_objects(rank, queue, event, lock, number, proxy, memory):
    with lock:
        number.value += 5
    event.set()
    proxy["pid"] = os.getpid()
    memory.buf[0] = 7
    queue.put(mp.current_process().name)


def test_arguments_that_only_a_spawn_can_pickle():
    queue, event, number = CONTEXT.Queue(), CONTEXT.Event(), CONTEXT.Value("i", 1)
    memory = SharedMemory(create=True, size=1)
    with CONTEXT.Manager() as manager:
        proxy = manager.dict()
        start_processes(use_shared_objects, (queue, event, CONTEXT.Lock(), number, proxy, memory))
        assert proxy["pid"] != os.getpid()
    next_number = int(CONTEXT.Process().name.rpartition("-")[2])
    assert queue.get(timeout=60) == f"SpawnProcess-{next_number - 1}"
    assert (event.is_set(), number.value, memory.buf[0]) == (True, 6, 7)
    memory.unlink()


def look_around(rank, folder):
    import only_there  # noqa: F401

    assert (ON_IMPORT, Path.cwd(), sys.argv) == ("set", folder, ["program", "--flag"])
    assert mp.current_process().daemon and mp.parent_process().is_alive()
    assert not changed_in_the_parent and "RANK" not in os.environ
    assert not {"conftest", "torch._dynamo"} & sys.modules.keys()
    os.environ["READ_ON_IMPORT"] = "changed in the worker"
    sys.exit(0)


def test_surroundings(tmp_path, monkeypatch):
    (tmp_path / "only_there.py").touch()
    changed_in_the_parent.append(True)
    monkeypatch.setenv("READ_ON_IMPORT", "set")
    monkeypatch.setattr(sys, "argv", ["program", "--flag"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    mp.spawn(look_around, (tmp_path,), daemon=True)
    assert os.environ["READ_ON_IMPORT"] == "set"


def go_wrong(rank, folder, how):
    (folder / f"pid{rank}").write_text(str(os.getpid()))
    if rank < int(os.environ.get("GUILTY", 0)):
        return
    if how == "raise":
        raise KeyError("on purpose")
    if how == "abort at exit":
        atexit.register(os.abort)
    if how == "skip":
        pytest.skip("a worker cannot")
    if isinstance(how, int):
        sys.exit(how)


def test_an_expected_exception(tmp_path, monkeypatch):
    monkeypatch.setenv("GUILTY", "1")
    with pytest.raises(mp.ProcessRaisedException, match="KeyError: 'on purpose'") as caught:
        mp.spawn(go_wrong, (tmp_path, "raise"), nprocs=2)
    assert caught.value.error_index == 1
    assert caught.value.msg.startswith("\n\n-- Process 1 terminated with the following error:\n")
    assert caught.value.__reduce__()[1][2] == int((tmp_path / "pid1").read_text())


def test_several_expected_exits(tmp_path):
    for how, code, signal_name in [(3, 3, None), ("abort at exit", -6, "SIGABRT")]:
        with pytest.raises(mp.ProcessExitedException) as caught:
            mp.spawn(go_wrong, (tmp_path, how))
        error = caught.value
        assert (error.error_index, error.exit_code, error.signal_name) == (0, code, signal_name)


def test_fails_by_itself_after_an_expected_exception(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match="another error"):
        mp.spawn(go_wrong, (tmp_path, "raise"))


class TestCase(unittest.TestCase):
    @pytest.fixture(autouse=True)
    def keep_folder(self, tmp_path):
        self.folder = tmp_path

    def test_fails_for_a_skip(self):
        mp.spawn(go_wrong, (self.folder, "skip"))


def with_a_fault(rank, folder, how):
    join(rank, folder)
    if rank == 1:
        assert how != "assert"  # test_fails[assert]
        if how == "segfault":
            ctypes.string_at(0)  # test_fails[segfault]
        if how == "return":
            return
    dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("how", ["assert", "segfault", "return"])
def test_fails(tmp_path, how):
    mp.spawn(with_a_fault, (tmp_path, how), nprocs=2)


def outlive_a_peer(rank, folder):
    join(rank, folder)
    if rank == 1:
        atexit.register((folder / "has exited").touch)
        return
    with pytest.raises(RuntimeError):
        dist.recv(torch.ones(1), src=1)
    assert (folder / "has exited").exists()


def test_a_worker_ends_without_its_peers(tmp_path):
    mp.spawn(outlive_a_peer, (tmp_path,), nprocs=2)


def spawn_again(rank, folder):
    if rank == 1:
        mp.spawn(go_wrong, (folder, "raise"))


@pytest.fixture
def error_of_a_grandchild(tmp_path):
    with pytest.raises(mp.ProcessRaisedException, match="on purpose") as caught:
        mp.spawn(spawn_again, (tmp_path,), nprocs=2)
    return caught.value


def test_nested_in_a_fixture(error_of_a_grandchild):
    assert error_of_a_grandchild.error_index == 1


def test_left_without_join(tmp_path):
    context = mp.spawn(touch, (tmp_path / "made",), join=False)
    while not context.join():
        time.sleep(0.01)
    assert context.processes[0].exitcode == 0


def test_left_as_a_fork(tmp_path):
    start_processes(lambda rank: touch(rank, tmp_path / "made"), start_method="fork")
    assert (tmp_path / "made").exists()


def test_left_with_a_lambda():
    with pytest.raises(Exception, match=r"pickle|local object"):
        mp.spawn(lambda rank: None)


def send(rank, connection):
    connection.send("hello")


def test_left_with_a_socket():
    ours, theirs = mp.Pipe()
    mp.spawn(send, (theirs,))
    assert ours.recv() == "hello"


def test_left_in_a_thread(tmp_path):
    thread = threading.Thread(target=mp.spawn, args=(touch, (tmp_path / "made",)))
    thread.start()
    thread.join()
    assert (tmp_path / "made").exists()


def test_left_under_capfd(capfd):
    mp.spawn(print, ("hello",))
    assert capfd.readouterr().out == "0 hello\n"


def test_left_with_another_umask(tmp_path):
    previous = os.umask(0o727)
    try:
        mp.spawn(touch, (tmp_path / "made",))
    finally:
        os.umask(previous)
    assert (tmp_path / "made").stat().st_mode & 0o777 == 0o040
