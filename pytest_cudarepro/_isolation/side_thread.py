"""What a rank does beside its test: answer inspections, and host the rendezvous."""

from __future__ import annotations

import _thread
import os
import re
import select
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pytest_cudarepro import _torch_api
from pytest_cudarepro._hardware.versions import holds
from pytest_cudarepro._isolation.channel import Channel
from pytest_cudarepro._isolation.messages import Collective, Snapshot

_SETTING_PREFIXES = ("NCCL_", "CUDA_", "TORCH_", "PYTORCH_")
_RECENT_COLLECTIVES = 200


def settings_in(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if name.startswith(_SETTING_PREFIXES)}


def answer_inspections(channel: Channel) -> None:
    def answer() -> None:
        with suppress(EOFError, OSError):
            while channel.receive():
                channel.send(Snapshot(settings_in(os.environ.copy()), _collectives()))

    # Below `threading`, so that a test which checks for leaked threads does not see it.
    _thread.start_new_thread(answer, ())


class Rendezvous:
    """The store that torchrun's agent would host, for tests that call `init_process_group`.

    It starts on the first connection: most tests never need it, and starting one looks up
    host names, which takes seconds where DNS is broken.
    """

    def __init__(self) -> None:
        self._store: object = None
        self._earlier_tests = 0

    def host(self, descriptors: list[int], port: int) -> None:
        """Only rank 0 gets a descriptor."""
        _torch_api.use_agent_store(port, self._key_prefix)
        for descriptor in descriptors:
            listener = socket.socket(fileno=descriptor)
            # An older client holds the GIL while it connects, so no thread could answer it.
            if holds(sys.modules["torch"].__version__, "<2.13"):
                self._start(listener, port)
            else:
                _thread.start_new_thread(self._start_when_needed, (listener, port))

    def end_test(self) -> None:
        self._earlier_tests += 1

    def _key_prefix(self) -> str | None:
        """A series keeps its store, in which a new group would find the last one's addresses."""
        return f"test{self._earlier_tests}" if self._earlier_tests else None

    def _start_when_needed(self, listener: socket.socket, port: int) -> None:
        events = select.poll()
        events.register(listener, select.POLLIN)
        with listener:
            if events.poll()[0][1] == select.POLLIN:
                self._start(listener, port)

    def _start(self, listener: socket.socket, port: int) -> None:
        self._store = sys.modules["torch.distributed"].TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=False,  # in torch 2.4, libuv's server cannot take over a socket
        )


def _collectives() -> tuple[Collective, ...] | None:
    try:
        found = [each for dump in _torch_api.flight_records() for each in read_flight_record(dump)]
    except Exception:  # a private format; without it the stacks still tell
        return None
    return tuple(found) or None


def read_flight_record(dump: dict[str, Any]) -> Iterator[Collective]:
    entries = dump.get("entries", [])
    last_batch = {
        entry["process_group"][0]: position
        for position, entry in enumerate(entries, start=-len(entries))
        if (entry["profiling_name"], entry["state"]) == ("nccl:coalesced", "completed")
    }
    for position, entry in enumerate(entries, start=-len(entries)):
        backend, _, name = entry["profiling_name"].partition(":")
        # gloo's entries stay "scheduled"; NCCL's are also retired when they time out.
        pending = entry["state"] != "completed" if backend == "nccl" else not entry["retired"]
        # So do the parts of an NCCL batch, which ends with an entry of its own.
        if entry["state"] == "scheduled" and backend == "nccl":
            pending = position > last_batch.get(entry["process_group"][0], position - 1)
        if pending or position >= -_RECENT_COLLECTIVES:
            group, description = entry["process_group"]
            members = str(dump.get("pg_config", {}).get(group, {}).get("ranks", ""))
            inputs = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
            yield Collective(
                "" if description == "default_pg" else group,
                tuple(map(int, re.findall(r"\d+", members))),
                name or backend,
                None if entry.get("is_p2p") else entry["collective_seq_id"],
                ", ".join(f"{dtype}{list(shape)}" for dtype, shape in inputs),
                pending,
            )
