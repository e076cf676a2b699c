"""The kernel's log of NVIDIA's driver, and what its tools say of a GPU that has failed."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, rows
from pytest_cudarepro._facts.kinds import Kind

_XID = r"xid \([^()]{1,80}\): "
_XIDS = {
    31: Kind.ILLEGAL_MEMORY_ACCESS,
    **dict.fromkeys(
        (46, 48, 62, 64, 74, 79, 94, 95, 110, 119, 120, 136, 140, 143, *range(144, 151), 155),
        Kind.HARDWARE_FAULT,
    ),
}

TABLE = [
    *rows(
        Kind.ILLEGAL_MEMORY_ACCESS,
        _XID + r"13,.{0,300}out of range address",
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.MISALIGNED_ADDRESS, _XID + r"13,.{0,300}misaligned address", source=Source.SUPERVISOR
    ),
    *rows(
        Kind.ILLEGAL_INSTRUCTION,
        _XID + r"13,.{0,300}illegal instruction",
        source=Source.SUPERVISOR,
    ),
    *rows(None, _XID + r"(?P<code>\d{1,3}),", codes=_XIDS, source=Source.SUPERVISOR),
    # These follow the line that says what a kernel has done wrong, if there is one.
    *rows(
        None,
        _XID + r"(?P<code>\d{1,3}),",
        codes=dict.fromkeys((8, 13, 32, 43, 69, 109), Kind.CUDA_ERROR),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.HARDWARE_FAULT,
        r"gpu has fallen off the bus",
        r"gpu is lost\. reboot the system",
        r"unable to determine the device handle for gpu",
        source=Source.SUPERVISOR,
    ),
]
