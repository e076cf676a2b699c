"""NCCL, and the other libraries through which GPUs talk: NVSHMEM and DeepEP."""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Source, harmless, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.NCCL_ERROR,
        r"nccl error(?: in\b|:| \d)",
        r"\bnccl(?:unhandledcudaerror|systemerror|internalerror|invalidargument|invalidusage)\b",
        r"duplicate gpu detected",
        r"multiple ranks (?:detected|are) using the same gpu",
        r"processgroupnccl is only supported with gpus",
    ),
    *rows(Kind.COLLECTIVE_TIMEOUT, r"nccltimeout"),
    *rows(
        Kind.PEER_LOST, r"remote process exited or there was a network error", r"ncclremoteerror"
    ),
    *rows(
        Kind.NCCL_ERROR,
        r"failed to extend /dev/shm",
        r"(?:error while (?:creating|attaching to)|failed to create) shared memory (?:segment"
        r"|file)",
        r"call to (?:posix_fallocate|connect|bind) failed",
        r"call to ibv_(?!open_device|get_device_list|fork_init)\w+ failed",
        r"got (?:completion (?:from peer .{1,80} )?with (?:error|status)"
        r"|cqe with error).{0,400}vendor",
        r"got cqe with error",
        r"async fatal event",
        r"communicator encountered a fatal error",
        r"bootstrap(?: root)? ?: (?:no socket interface found|mismatch in"
        r"|rank \d+ of \d+ ranks has already)",
        r"mismatched nccl version detected",
        r"failed to initialize any net plugin",
        r"nccl warn .{0,80}(?:connect to \S+ (?:failed|returned .{1,80}exceeded)"
        r"|network \w+ not found|wrong type \d)",
        r"message truncated ?: receiv",
        r"failed to bind nvlink sharp",
        r"p2p is disabled between nvlink connected gpus",
        r"test nccl failure",
        r"nccl[\w .]{0,30} failed: (?:unhandled (?:system|cuda) error|internal error"
        r"|invalid usage)",
    ),
    *rows(
        Kind.NCCL_ERROR,
        r"nvshmem.{0,200}non-zero status: -?\d",
        r"non-zero status: -?\d.{0,200}(?:nvshmem|ibv_|transport|bootstrap)",
    ),
    *rows(Kind.OUT_OF_MEMORY, r"failed to cuda (?:calloc|malloc)(?: async)? \d+ bytes"),
    *rows(Kind.COLLECTIVE_TIMEOUT, r"deepep (?:[\w:]+ ){0,5}timeout"),
    *rows(
        Kind.PEER_LOST,
        r"call to (?:recv from|send to) \S+ failed",
        r"nccl communicator was aborted on rank",
        source=Source.INDIRECT,
    ),
    *harmless(
        r"nccl.{0,400}, retrying",
        r"nccltimeout\W? ?[=:] ?\d",
        r"init failed for (?:remote )?transport",
        r"nccl warn .{0,200}(?:falling back|defaulting to)",
    ),
]
