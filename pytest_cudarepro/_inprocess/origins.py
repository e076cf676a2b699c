"""Marking an exception with the collective or the op that has raised it.

Other ops run while an exception unwinds, so the last one need not be the guilty one. Keeping the
exception instead would keep the tensors of its frames, where the job handles it.
"""

from __future__ import annotations

from contextlib import suppress

_ATTRIBUTE = "_cudarepro_raised_by"


def mark(error: BaseException, **raised_by: int | None) -> None:
    """Give `call`, its index, or `op`, its position in the ring. The first mark stays."""
    with suppress(Exception):
        vars(error).setdefault(_ATTRIBUTE, raised_by)


def of(error: BaseException) -> dict[str, int | None]:
    return getattr(error, _ATTRIBUTE, {})
