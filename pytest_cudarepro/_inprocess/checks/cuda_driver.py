"""Asking the CUDA driver directly, which knows of every library's GPU work. Nothing starts it."""

from __future__ import annotations

from functools import cache
from typing import Any

from pytest_cudarepro._util.unpatched import ctypes

_SUCCESS = 0
_KNOWN_ERRORS = {700: b"an illegal memory access was encountered"}
"""For a driver that cannot put an error into words."""


@cache
def load() -> Any:
    """`None` on a machine without a driver. Loading it reads no variable and opens no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    if not hasattr(driver, "cuDeviceGetCount"):
        return None
    return driver


def is_started() -> bool:
    return _device_count() is not None


def has_context() -> bool:
    return bool(_active_devices())


def synchronize() -> None:
    """Wait for each primary context, and raise any error that a kernel has left there."""
    driver = load()
    for device in _active_devices():
        previous, context = ctypes.c_void_p(), ctypes.c_void_p()
        _check(driver.cuCtxGetCurrent(ctypes.byref(previous)))
        _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
        try:
            _check(driver.cuCtxSetCurrent(context))
            _check(driver.cuCtxSynchronize())
        finally:
            driver.cuCtxSetCurrent(previous)
            driver.cuDevicePrimaryCtxRelease_v2(device)


def _device_count() -> int | None:
    """None until something has started the driver."""
    driver, count = load(), ctypes.c_int()
    if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) != _SUCCESS:
        return None
    return count.value


def _active_devices() -> list[int]:
    devices = []
    for ordinal in range(_device_count() or 0):
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        _check(load().cuDeviceGet(ctypes.byref(device), ordinal))
        _check(load().cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)))
        if active.value:
            devices.append(device.value)
    return devices


def _check(result: int) -> None:
    if result == _SUCCESS:
        return
    text = ctypes.c_char_p(_KNOWN_ERRORS.get(result))
    if hasattr(load(), "cuGetErrorString"):
        load().cuGetErrorString(result, ctypes.byref(text))
    message = "unknown error"
    if text.value:
        message = text.value.decode()
    raise RuntimeError(f"CUDA driver error: {message} ({result})")
