"""A script that prints the UUIDs of the devices that CUDA sees, in CUDA's order.

It starts the driver, so it runs in a process of its own.
"""

import ctypes
import uuid

if __name__ == "__main__":
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device = ctypes.c_int(), ctypes.c_int()
    identity = ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise SystemExit(1)
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid(
            identity, device
        ):
            raise SystemExit(1)
        print(f"GPU-{uuid.UUID(bytes=identity.raw)}")
