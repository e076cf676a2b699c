"""Running torch with and without the watcher's log of ops, and comparing all that can be seen."""

import os
import re
import warnings
from contextlib import contextmanager, nullcontext

import torch

from pytest_cudarepro._inprocess import names, start
from pytest_cudarepro._inprocess.listeners.op_log import OpLog


@contextmanager
def logging_ops():
    """As under `capture --ops`. A fault of the log is a failure."""
    descriptor = os.memfd_create("ops")
    os.ftruncate(descriptor, names.RING_BYTES[names.OPS])
    faults = []
    log = OpLog(descriptor, on_fault=faults.append)
    start.prepare().add(log)
    try:
        yield
    finally:
        start.prepare().remove(log)
        os.close(descriptor)
    if faults:
        raise faults[0]


def outcome(function, *, is_watched):
    """What it returns, as plain data, or else its error."""
    torch.manual_seed(0)
    with warnings.catch_warnings(), logging_ops() if is_watched else nullcontext():
        warnings.simplefilter("ignore")
        try:
            result = function()
        except Exception as error:
            result = Error(error)
    return plain(result)


class Error(str):
    def __new__(cls, error):
        first_line = re.sub(r"0x[0-9a-f]+", "", str(error).partition("\n")[0])
        return super().__new__(cls, f"{type(error).__name__}: {first_line}")


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, torch.Tensor):
        return _plain_tensor(value)
    if isinstance(value, float | complex):
        return repr(value)  # NaN is not equal to itself
    return value


def _plain_tensor(tensor):
    facts = {"dtype": tensor.dtype, "shape": tuple(tensor.shape), "layout": tensor.layout}
    facts["requires_grad"] = tensor.requires_grad
    with torch.inference_mode():
        dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
        if dense.is_complex():
            dense = torch.view_as_real(dense)
        facts["values"] = repr(dense.tolist())
    return facts
