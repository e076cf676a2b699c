"""Where ranks meet: the store that torchrun's agent would host, and the default group."""

from __future__ import annotations

import importlib
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.protocol.messages import RankIdentity
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._util.unpatched import os, signal, socket


def host_store(listener: int) -> NoReturn:
    """Be the store for tests that call `init_process_group` themselves, until this is killed."""
    importlib.import_module("torch")
    with socket.socket(fileno=os.dup(listener)) as duplicate:
        address, port = duplicate.getsockname()
    # It serves from a thread of its own, for as long as this name holds it.
    _store = torch_api.c10d().TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener,
        use_libuv=False,  # in torch 2.4, libuv's server cannot take over a socket
    )
    while True:
        signal.pause()


class StoreClient:
    """What leads a test's own `init_process_group` to the store at `MASTER_PORT`.

    A rank installs it once, and calls `end_test` after each test, so that the next has new keys.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._earlier_tests = 0

    def install(self) -> None:
        torch_api.use_agent_store(self._topology.port, self._prefix)

    def end_test(self) -> None:
        self._earlier_tests += 1

    def _prefix(self) -> str | None:
        """The prefix for the present test's keys, if it needs one.

        A series keeps its store, in which a new group would find the last one's addresses.
        """
        if self._topology.prefix:
            return f"{self._topology.prefix}/own"
        if self._earlier_tests:
            return f"test{self._earlier_tests}"
        return None


def make_group(identity: RankIdentity, test_seconds: float) -> Any:
    """Make the default group of the `process_group` fixture.

    Nothing calls `destroy_process_group` for it, as that can block once a peer is gone.
    """
    import torch
    import torch.distributed as dist

    # Our timeout must come first, as only it takes every rank's stack.
    timeout = timedelta(days=1, seconds=min(test_seconds, 10**6))
    topology = identity.topology
    c10d = torch_api.c10d()
    if topology.prefix:
        agent_store = c10d.TCPStore(topology.address, topology.port, timeout=timeout)
        store = c10d.PrefixStore(topology.prefix, agent_store)
    else:
        store = c10d.FileStore(str(topology.store), topology.world_size)
    store.set_timeout(timeout)
    device_id = None
    if identity.backend == "nccl":
        device = torch.device("cuda", identity.device_index)
        torch.cuda.set_device(device)
        if identity.eager:
            device_id = device  # given this, torch connects at once and not in the first collective
    dist.init_process_group(
        identity.backend,
        store=store,
        rank=identity.rank,
        world_size=topology.world_size,
        timeout=timeout,
        device_id=device_id,
    )
    return dist.group.WORLD


def hang_up(store_port: int) -> None:
    """Shut every connection over IP but those of the store, which would outlive a launched rank."""
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            connection = socket.socket(fileno=int(name))
            try:
                if _leads_to_a_peer(connection, store_port):
                    connection.shutdown(socket.SHUT_RDWR)
            finally:
                connection.detach()  # the descriptor still belongs to whoever opened it


def _leads_to_a_peer(connection: socket.socket, store_port: int) -> bool:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    own_port = connection.getsockname()[1]
    other_port = connection.getpeername()[1]
    return store_port not in (own_port, other_port)
