"""Real error messages, each with the kind that it must be read as."""

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import PATTERNS
from pytest_cudarepro._facts.kinds import Kind

# The rows' own examples do not show these: CUDA's everyday words, and a pattern's other branches.
BEYOND_THE_EXAMPLES = [
    ("misaligned-address", "CUDA error: misaligned address"),
    ("context-lost", "CUDA error: hardware stack error"),
    ("context-lost", "CUDA error: invalid program counter"),
    ("context-lost", "CUDA_ERROR_INVALID_PC"),
    ("invalid-argument", "CUDA error: invalid argument"),
    ("invalid-argument", "CUDA driver error: invalid argument"),
    ("invalid-argument", "transport/p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'"),
    ("invalid-argument", "Cuda failure 1 'invalid argument'"),
    ("invalid-argument", "BatchPrefill failed with error code invalid argument"),
    ("invalid-argument", "CUresult error  result=1 file=saver.cpp func=pause line=7"),
    ("invalid-configuration", "out of resource: threads, Required: 2048, Hardware limit: 1024."),
    ("out-of-memory", "CUDA error: out of memory"),
    ("out-of-memory", "Cuda failure 2 'out of memory'"),
    ("out-of-memory", "RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB on device ordinal 0"),
    ("out-of-memory", "CUresult error: 2 (out of memory) in cu_mem_create"),
    ("device-unavailable", "CUDA Runtime Error(46): all CUDA-capable devices are busy or unavailable"),
    ("hardware-fault", "CUDA error: uncorrectable NVLink error detected during the execution"),
    ("fork-after-init", "CUDA error: initialization error"),
    ("cuda-error", "CUDA error: operation not permitted when stream is capturing"),
    ("cuda-error", "BatchPrefill failed with error code invalid resource handle"),
    ("cuda-error", "CUresult error: 401 in cu_mem_map"),
    ("context-lost", "CUresult error: 721 in cu_launch"),
    ("context-lost", "CUDA driver error: 810"),
    ("cuda-error", "CUDA error in gemm.cu:88: the stream is gone"),
    ("invalid-argument", "HIP error: invalid argument"),
    ("cuda-error", "HIP error: shared object initialization failed"),
    ("illegal-memory-access", "Xid (PCI:0000:2a:00): 13, Graphics SM Warp Exception on (GPC 1): MMU Fault"),
    ("illegal-memory-access", "CUDA Exception: Warp Out of range Address"),
    ("collective-timeout", "NCCL timeout when waiting for nonblocking call to become successful."),
]  # fmt: skip
# These are the errors that name a reason by themselves, whatever else a log holds.
EXAMPLES = [
    (row.kind.value, row.example)
    for row in PATTERNS
    if row.source not in (Source.INDIRECT, Source.HARMLESS)
    and row.kind not in (None, Kind.CRASH, Kind.EXCEPTION, Kind.HANG)
    and not row.codes
]
HINTS = """\
CUDA kernel errors might be asynchronously reported at some other API call.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."""
