"""A stand-in for the state of CUDA in one process, as torch.cuda shows it."""

import os
from types import SimpleNamespace

import torch

ILLEGAL = "CUDA error: an illegal memory access was encountered"
state = SimpleNamespace(started=False, lost=False, allocated=0, reserved=0, synchronized=0)


def synchronize(device=None):
    __tracebackhide__ = True
    state.started = True
    state.synchronized += 1
    if state.lost:
        raise RuntimeError(ILLEGAL)


def launch(faulty=False):
    if state.lost:
        raise RuntimeError(ILLEGAL)
    state.started, state.lost = True, faulty
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
        synchronize()


def allocate(size, from_driver=True):
    launch()
    state.allocated += size
    state.reserved += size * from_driver


torch.cuda.is_initialized = lambda: state.started
torch.cuda.synchronize = synchronize
torch.cuda.empty_cache = lambda: None
torch.cuda.memory_allocated = lambda device: state.allocated
torch.cuda.memory_reserved = lambda device: state.reserved
torch._C._cuda_hasPrimaryContext = torch._C._cuda_clearCublasWorkspaces = None
