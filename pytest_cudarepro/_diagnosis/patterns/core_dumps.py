"""What the driver prints as it writes a GPU's core dump, and what cuda-gdb says of one.

The names are those of `cudadebugger.h` and of cuda-gdb 13.2.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, MessagePattern, Source, rows
from pytest_cudarepro._facts.kinds import Kind


def _exceptions(kind: Kind, names: str, example: str) -> list[MessagePattern]:
    """The driver spells a name with underscores where cuda-gdb has spaces."""
    names = names.replace(" ", "[ _-]")
    return rows(
        kind,
        Message(
            rf"an exception of type cudbg_exception_[a-z]+_(?:{names})",
            example=f"an exception of type CUDBG_EXCEPTION_{example.upper().replace(' ', '_')}",
        ),
        Message(rf"cuda exception: [a-z]+ (?:{names})", example=f"CUDA Exception: {example}"),
    )


TABLE = [
    *_exceptions(
        Kind.ILLEGAL_MEMORY_ACCESS,
        "illegal address|out of range address|mmu fault|illegal constant|invalid const",
        example="Warp Illegal Address",
    ),
    *_exceptions(Kind.MISALIGNED_ADDRESS, "misaligned address", example="Warp Misaligned Address"),
    *_exceptions(Kind.ILLEGAL_INSTRUCTION, "illegal instr", example="Warp Illegal Instruction"),
    *_exceptions(Kind.DEVICE_SIDE_ASSERT, "assert", example="Warp Assert"),
    *_exceptions(Kind.CONTEXT_LOST, "[a-z]", example="Warp Invalid PC"),
    # cuda-gdb names no exception for a dump that was taken of a kernel that hangs.
    *rows(
        Kind.HANG,
        Message(r"opening gpu coredump: ", example="Opening GPU coredump: core_n1.4168"),
        source=Source.INDIRECT,
    ),
]
