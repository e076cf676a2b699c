"""A script that prints the UUIDs of the devices that CUDA sees, in CUDA's order.

It starts the driver, so it runs in a process of its own.
"""

import ctypes
import uuid


def _check(status: int) -> None:
    if status != 0:
        raise SystemExit(1)


if __name__ == "__main__":
    cuda = ctypes.CDLL("libcuda.so.1")
    count = ctypes.c_int()
    device = ctypes.c_int()
    identity = ctypes.create_string_buffer(16)
    _check(cuda.cuInit(0))
    _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for ordinal in range(count.value):
        _check(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        _check(cuda.cuDeviceGetUuid(identity, device))
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
