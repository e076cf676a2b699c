"""Pieces of logs, and the forms in which users save them."""

import gzip
import io

from messages import HINTS

from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.scan import LogScanner

ILLEGAL = "RuntimeError: CUDA error: an illegal memory access was encountered"
PEER = "RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:5001"
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=47, OpType=ALLREDUCE)"
NOTICES = [
    "W0513 05:03:07.672000 4162 elastic/api.py:897] Sending process 4168 closing signal SIGTERM",
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:",
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
]
HEALTHY = f"""\
#!/bin/bash
# without this we get CUDA error: out of memory
export NCCL_DEBUG=INFO  # or else Cuda failure 'invalid argument' says nothing
node0:41:52 [1] NCCL INFO NET/Plugin: Failed to find ncclNetPlugin_v8 symbol.
node0:41:52 [1] NCCL INFO NET/IB : No device found.
node0:41:52 [1] NCCL INFO comm 0x55 rank 1 nranks 2 cudaDev 1 - Init COMPLETE
NCCL version 2.21.5+cuda12.4
[rank0]: step 1 loss 0.5 timeout=600 error_rate 0.1 on cuda:0
[W socket.cpp:464] [c10d] The server socket has failed to bind to [::]:29500 (errno: 97).
[W socket.cpp:697] [c10d] The client socket has failed to connect to [n0]:29500 (errno: 99).
node0:41:52 [1] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_open_device failed
E cuda_driver.cc:266] failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device
Allocator ran out of memory trying to allocate 2GiB. The caller indicates that this is not a failure
cuMemCreate CUDA_ERROR_OUT_OF_MEMORY (may not be an issue)
Exception out of resource: shared memory, Required: 9, Hardware limit: 8. for benchmark choice A
NVRM: Xid (PCI:0000:3b:00): 63, Row Remapper: New row marked for remapping
[launch.py:351:main] Process 4101 exits successfully.
slurmstepd: error: StepId=4.0 hit memory limit at least once during execution.
+    if (status == CUBLAS_STATUS_NOT_SUPPORTED) {{
-    fallback(CUDNN_STATUS_BAD_PARAM)
    812     raise RuntimeError("CUDA out of memory")
--> 813     check(CUBLAS_STATUS_ALLOC_FAILED)
PCIe Bus Error: severity=Corrected, type=Physical Layer
sample: why is there a segmentation fault?
Uncorrectable ECC errors : 0
If you see CUDA out of memory, use a smaller model.
ncclTimeout=1800
blas.cpp:9: warning: enumeration value 'HIPBLAS_STATUS_UNKNOWN' not handled in switch [-Wswitch]
    hipErrorOutOfMemory = 2,
worker process 4411 exited with error code 1
calling abort(404): no such model
a download has met an error: Operation timed out after 30000 ms
========= ERROR SUMMARY: 0 errors
export X=1 #avoid CUDA out of memory
        "CUDA out of memory",
  File "train.py", line 3, in check
    retry_on("CUDA error: out of memory")
{HINTS}
"""
ENCODINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a bom": lambda text: text.encode("utf-16-be"),
    "latin-1": lambda text: text.encode("latin-1", "replace"),
    "runs of zeros": lambda text: bytes(300_000) + text.encode().replace(b"\n", b"\n" + bytes(99)),
    "gzip": lambda text: gzip.compress(text.encode()),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}


def read(*logs, **named):
    return find_cause(errors_in(*logs, **named))


def errors_in(*logs, **named):
    errors = LogErrors()
    for name, log in {**{f"{n}.log": log for n, log in enumerate(logs)}, **named}.items():
        data = log.encode() if isinstance(log, str) else log
        errors.add(LogScanner(io.BufferedReader(io.BytesIO(data))), name)
    return errors


def answer(*logs, **named):
    found = read(*logs, **named)
    return found and (found.kind.value, found.rank, found.printed.number)


def traceback(error, *frames, prefix=""):
    """A frame is a path, a line and a function."""
    lines = ["Traceback (most recent call last):"]
    for path, line, function in frames or [("/app/train.py", 7, "main")]:
        lines += [f'  File "{path}", line {line}, in {function}', "    step()"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, error])


def summary(*failures):
    """A failure is a rank, a local rank and an exit code. The last is torchrun's root cause."""
    entries = [
        f"[{rank}]:\n  rank      : {rank} (local_rank: {local})\n"
        f"  exitcode  : {code} (pid: {900 + rank})\n  error_file: <N/A>\n"
        for rank, local, code in failures
    ]
    others = "".join(entries[:-1])
    return f"{NOTICES[1]}\nFailures:\n{others}Root Cause (first observed failure):\n{entries[-1]}"


def timeouts(*ranks, of=None):
    """`of` is the size of the world, which the log then states at its end."""
    lines = [f"[rank{rank}]:[E1 x.cpp:6] [Rank {rank}] {TIMEOUT}\n" for rank in ranks]
    return "".join(lines) + f"world_size={of}\n" * bool(of)
