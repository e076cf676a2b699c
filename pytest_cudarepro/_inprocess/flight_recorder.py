"""Asking torch's flight recorder for the calls that have not finished.

Only it knows whether an NCCL call has completed, and it also sees calls that are made on a backend
directly, which do not pass the dispatcher.
"""

from __future__ import annotations

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._facts.flight_entries import Record, pending_in


def pending_calls(*, with_frames: bool) -> tuple[Record, ...]:
    """Each is the JSON of a `Call`. Finding their lines is slow, and is done `with_frames`."""
    try:
        dumps = torch_api.flight_records(with_frames=with_frames)
        members = torch_api.members_of_groups()
        return tuple(call for dump in dumps for call in pending_in(dump, members))
    except Exception:  # the format is private, and the watcher's own records still tell
        return ()
