"""The kernel's log of NVIDIA's driver, and what its tools say of a GPU that has failed.

The messages come from public logs of `dmesg` and `nvidia-smi`.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, rows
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
        Message(
            _XID + r"13,.{0,300}(?:out of range address|mmu fault)",
            example=(
                "NVRM: Xid (PCI:0000:2a:00): 13, Graphics SM Warp "
                "Exception on (GPC 0, TPC 0, SM 0): Out Of Range Address"
            ),
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.MISALIGNED_ADDRESS,
        Message(
            _XID + r"13,.{0,300}misaligned address",
            example=(
                "NVRM: Xid (PCI:0000:2a:00): 13, Graphics SM Warp "
                "Exception on (GPC 0, TPC 0, SM 0): Misaligned Address"
            ),
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        Kind.ILLEGAL_INSTRUCTION,
        Message(
            _XID + r"13,.{0,300}illegal instruction",
            example=(
                "NVRM: Xid (PCI:0000:2a:00): 13, Graphics SM Warp Exception"
                " on (GPC 0, TPC 0, SM 0): Illegal Instruction Parameter"
            ),
        ),
        source=Source.SUPERVISOR,
    ),
    *rows(
        None,
        Message(
            _XID + r"(?P<code>\d{1,3}),",
            example=(
                "NVRM: Xid (PCI:0000:2a:00): 119, pid=4168, name=python3, "
                "Timeout after 6s of waiting for RPC response from GPU0 GSP!"
            ),
        ),
        codes=_XIDS,
        source=Source.SUPERVISOR,
    ),
    # These follow the line that says what a kernel has done wrong, if there is one.
    *rows(
        None,
        Message(
            _XID + r"(?P<code>\d{1,3}),",
            example="NVRM: Xid (PCI:0000:2a:00): 43, pid=4168, name=python3, Ch 00000008",
        ),
        codes=dict.fromkeys((8, 13, 32, 43, 69, 109), Kind.CUDA_ERROR),
        source=Source.INDIRECT,
    ),
    *rows(
        Kind.HARDWARE_FAULT,
        Message(
            r"gpu has fallen off the bus",
            example="NVRM: GPU 0000:2a:00.0: GPU has fallen off the bus.",
        ),
        Message(
            r"gpu is lost\. reboot the system",
            example=(
                "Unable to determine the device handle for GPU 0000:2A:00.0:"
                " GPU is lost.  Reboot the system to recover this GPU"
            ),
        ),
        Message(
            r"unable to determine the device handle for gpu",
            example="Unable to determine the device handle for GPU0000:2A:00.0: Unknown Error",
        ),
        source=Source.SUPERVISOR,
    ),
]
