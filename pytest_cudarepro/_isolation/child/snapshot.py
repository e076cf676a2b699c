"""Showing where a process is, also when it is stuck or dying. Any program can load this."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._inprocess import native_stack
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    BlockingCall,
    Collective,
    Group,
    Inspect,
    Snapshot,
    settings_in,
)
from pytest_cudarepro._isolation.protocol.stacks import DUMP_SIGNAL
from pytest_cudarepro._util.unpatched import faulthandler, os, thread, traceback

_RECENT_COLLECTIVES = 200


def dump_stacks_to(descriptor: int) -> None:
    """Write every thread's stack there on a fatal signal, and on `DUMP_SIGNAL`."""
    faulthandler.enable(descriptor)
    native_stack.write_to(descriptor)
    faulthandler.register(DUMP_SIGNAL, descriptor)


def answer_inspections(channel: Channel) -> None:
    """Start a thread that tells the process's variables, collectives and stack when asked."""
    main, current_frames = thread.get_ident(), sys._current_frames

    def stack() -> str:
        return "Thread 0x\n" + "".join(
            f'  File "{frame.f_code.co_filename}", line {line or 0} in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_stack(current_frames()[main])
        )

    def answer() -> None:
        with suppress(EOFError, OSError):
            while isinstance(request := channel.receive()[0], Inspect):
                collectives = _collectives(request.with_frames)
                variables = settings_in(os.environ.copy())
                blocked_in = _blocking_call(current_frames()[main])
                channel.send(Snapshot(variables, collectives, stack(), blocked_in))

    # Below `threading`, so that a test which checks for leaked threads does not see it.
    thread.start_new_thread(answer, ())


def _blocking_call(innermost: FrameType) -> BlockingCall | None:
    try:
        found = torch_api.ranks_of_call(innermost)
    except Exception:  # private names, read while the main thread may move on
        return None
    return BlockingCall(*found) if found else None


def _collectives(with_frames: bool) -> tuple[Collective, ...] | None:
    try:
        dumps = torch_api.flight_records(with_frames=with_frames)
        members = torch_api.members_of_groups()
        found = [each for dump in dumps for each in read_flight_record(dump, members)]
    except Exception:  # a private format; without it the stacks still tell
        return None
    return tuple(found) or None


def read_flight_record(
    dump: dict[str, Any], members: Mapping[str, tuple[int, ...]]
) -> Iterator[Collective]:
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
            is_default = description == "default_pg"
            recorded = str(dump.get("pg_config", {}).get(group, {}).get("ranks", ""))
            inputs = zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False)
            frames = entry.get("frames", ()) if pending else ()
            yield Collective(
                Group(
                    "" if is_default else group,
                    "" if is_default or description == "undefined" else description,
                    members.get(group) or tuple(map(int, re.findall(r"\d+", recorded))),
                ),
                name or backend,
                None if entry.get("is_p2p") else entry["collective_seq_id"],
                ", ".join(f"{dtype}{list(shape)}" for dtype, shape in inputs),
                pending,
                tuple((frame["filename"], frame["line"]) for frame in frames),
            )
