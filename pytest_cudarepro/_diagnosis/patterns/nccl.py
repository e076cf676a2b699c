"""NCCL, and the other libraries through which GPUs talk: NVSHMEM and DeepEP.

The messages are those of NCCL 2.30 and its earlier releases, NVSHMEM 3.4, DeepEP and torch 2.14.
Those of nccl-tests and XLA come from public logs.
"""

from __future__ import annotations

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, harmless, rows
from pytest_cudarepro._facts.kinds import Kind

TABLE = [
    *rows(
        Kind.NCCL_ERROR,
        Message(
            r"nccl error(?: in\b|:| \d|, unhandled)",
            example="NCCL error in: NCCLUtils.hpp:268, invalid usage, NCCL version 2.21.5",
        ),
        Message(
            r"\bnccl(?:unhandledcudaerror|systemerror|internalerror"
            r"|invalidargument|invalidusage)\b",
            example="ncclInvalidArgument: Invalid value for an argument.",
        ),
        Message(
            r"duplicate gpu detected",
            example="Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
        ),
        Message(
            r"multiple ranks (?:detected|are) using the same gpu",
            example="Multiple Ranks are using the same GPU/Partition.",
        ),
        Message(
            r"processgroupnccl is only supported with gpus",
            example="ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        ),
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r"remote process exited or there was a network error",
            example=(
                "NCCL error: remote process exited or there"
                " was a network error, NCCL version 2.21.5"
            ),
        ),
        Message(
            r"ncclremoteerror",
            example=(
                "ncclRemoteError: A call failed possibly due to a "
                "network error or a remote process exiting prematurely."
            ),
        ),
    ),
    *rows(
        Kind.NCCL_ERROR,
        Message(
            r"failed to extend /dev/shm",
            example="NCCL WARN Error: failed to extend /dev/shm/nccl-Zx3Ab1 to 9637892 bytes",
        ),
        Message(
            r"(?:error while (?:creating|attaching to)|failed to create) shared memory (?:segment"
            r"|file)",
            example=(
                "NCCL WARN Error while creating shared memory"
                " segment /dev/shm/nccl-Zx3Ab1 (size 9637888)"
            ),
        ),
        Message(
            r"call to (?:posix_fallocate|connect|bind) failed",
            example="NCCL WARN Call to bind failed: Cannot assign requested address",
        ),
        Message(
            r"call to ibv_(?!open_device|get_device_list|fork_init)\w+ failed",
            example="NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory",
        ),
        Message(
            r"got (?:completion (?:from peer .{1,80} )?with (?:error|status)"
            r"|cqe with error).{0,400}vendor",
            example=(
                "NCCL WARN NET/IB: Got completion from peer 192.0.2.4<4100>"
                " with status=12 opcode=0 len=0 vendor err 129 (Recv)"
            ),
        ),
        Message(
            r"got cqe with error",
            example=(
                "NCCL WARN NET/IB: Got CQE with error (devIndex=0, "
                "req=0x7f10, comm=0x7f20 (send), wr_id=3, qp_num=71)"
            ),
        ),
        Message(
            r"async fatal event",
            example="NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error",
        ),
        Message(
            r"communicator encountered a fatal error",
            example="NCCL WARN communicator encountered a fatal error (detected in ncclIbTest)",
        ),
        Message(
            r"bootstrap(?: root)? ?: (?:no socket interface found|mismatch in"
            r"|rank \d+ of \d+ ranks has already)",
            example="NCCL WARN Bootstrap : no socket interface found",
        ),
        Message(
            r"mismatched nccl version detected",
            example=(
                "NCCL WARN Mismatched NCCL version detected "
                ": rank 1 version 22105 rank 0 version 22703"
            ),
        ),
        Message(
            r"failed to initialize any net plugin",
            example="NCCL WARN Failed to initialize any NET plugin",
        ),
        Message(
            r"nccl warn .{0,80}(?:connect to \S+ (?:failed|returned .{1,80}exceeded)"
            r"|network \w+ not found|wrong type \d)",
            example=(
                "NCCL WARN socketPollConnect: connect to 192.0.2.2<4100> returned "
                "Connection refused, exceeded error retry count after 35 attempts"
            ),
        ),
        Message(
            r"message truncated ?: receiv",
            example="NCCL WARN Message truncated : received 1024 bytes instead of 512",
        ),
        Message(
            r"collective mismatch error",
            example="NCCL WARN NET/IB : collective mismatch error, local size 64 remote size 32",
        ),
        Message(
            r"net/socket ?: no (?:usable listening )?interface found",
            example="NCCL WARN NET/Socket : no interface found",
        ),
        Message(
            r"attempted to connect incompatible devices",
            example="NCCL WARN NET/IB : Attempted to connect incompatible devices: [0]mlx5_2:1/IB",
        ),
        Message(
            r"mnnvl \(cliquesize \d+\) is available but not",
            example="NCCL WARN MNNVL (cliqueSize 4) is available but not working on this system.",
        ),
        Message(
            r"failed to bind nvlink sharp",
            example="Failed to bind NVLink SHARP (NVLS) Multicast memory of size 4194304",
        ),
        Message(
            r"p2p is disabled between nvlink connected gpus",
            example="NCCL WARN P2P is disabled between NVLINK connected GPUs 1 and 0.",
        ),
        Message(
            r"test nccl failure",
            example="n3: Test NCCL failure common.cu:958 'unhandled system error'",
        ),
        Message(
            r"nccl[\w .]{0,30}(?:\(.{0,300}\))? failed: "
            r"(?:unhandled (?:system|cuda) error|internal error|invalid usage)",
            example="NCCL operation ncclGroupEnd() failed: unhandled system error",
        ),
    ),
    *rows(
        Kind.NCCL_ERROR,
        Message(
            r"nvshmem.{0,200}non-zero status: -?\d",
            example=(
                "/src/nvshmem/src/host/mem/mem_heap.cpp:90: non-zero status: 7 cuMemCreate failed"
            ),
        ),
        Message(
            r"non-zero status: -?\d.{0,200}(?:nvshmem|ibv_|transport|bootstrap)",
            example="ibrc.cpp:500: non-zero status: 110 ibv_modify_qp failed",
        ),
    ),
    *rows(
        Kind.OUT_OF_MEMORY,
        Message(
            r"failed to cuda (?:calloc|malloc)(?: async)? \d+ bytes",
            example="NCCL WARN Failed to CUDA calloc 10485760 bytes",
        ),
    ),
    *rows(
        Kind.HOST_OUT_OF_MEMORY,
        Message(
            r"(?:failed to cuda host alloc|nccl warn failed to malloc) \d+ bytes",
            example="NCCL WARN Failed to CUDA host alloc 8388608 bytes",
        ),
    ),
    *rows(
        Kind.COLLECTIVE_TIMEOUT,
        Message(
            r"deepep (?:[\w:]+ ){0,5}timeout",
            example="DeepEP timeout check failed: rank = 2, thread = 0, value = 1024)",
        ),
    ),
    *rows(
        Kind.PEER_LOST,
        Message(
            r"call to (?:recv from|send to) \S+ failed",
            example=(
                "NCCL WARN Net : Call to recv from 192.0.2.2<4100> failed : Connection timed out"
            ),
        ),
        Message(
            r"nccl communicator was aborted on rank",
            example="NCCL communicator was aborted on rank 1.",
        ),
        source=Source.INDIRECT,
    ),
    *harmless(
        # Only the file tells that it is the listener of RAS, without which NCCL goes on.
        Message(
            r"client_support\.cc:\d+ (?:\(\w+\) )?nccl warn",
            example="ras/client_support.cc:170 NCCL WARN Call to bind failed: Permission denied",
        ),
        Message(
            r"proceeding without nvls support",
            example="Failed to bind NVLink SHARP (NVLS) memory. Proceeding without NVLS support.",
        ),
        Message(
            r"nccl.{0,400}, retrying",
            example=(
                "NCCL WARN socketPollConnect: connect to 192.0.2.2<4100> returned"
                " Connection refused, retrying (1/34) after sleep for 100 msec"
            ),
        ),
        Message(
            r"init failed for (?:remote )?transport",
            example="WARN: init failed for remote transport: ibrc",
        ),
        Message(
            r"nccl warn .{0,200}(?:falling back|defaulting to)",
            example="NCCL WARN NCCL_NET_MERGE_POLICY: unknown value 'RAILS', defaulting to ALL",
        ),
    ),
]
