"""Telling the parent where a rank is, also while its test is stuck."""

from __future__ import annotations

import sys
from contextlib import suppress

from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._facts.stacks import frames_from
from pytest_cudarepro._inprocess import flight_recorder
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import Inspect, Snapshot
from pytest_cudarepro._util.unpatched import os, thread


def answer_inspections(channel: Channel) -> None:
    """Start a thread that tells the process's variables, pending calls and stack when asked."""
    main_thread = thread.get_ident()
    current_frames = sys._current_frames  # which the test may patch

    def answer() -> None:
        with suppress(EOFError, OSError):
            while True:
                request, _ = channel.receive()
                if not isinstance(request, Inspect):
                    return
                snapshot = Snapshot(
                    pending_calls=flight_recorder.pending_calls(with_frames=request.with_frames),
                    variables=settings_in(os.environ.copy()),
                    main_thread=frames_from(current_frames()[main_thread]),
                )
                channel.send(snapshot)

    # Below `threading`, so that a test which checks for leaked threads does not see it.
    thread.start_new_thread(answer, ())
