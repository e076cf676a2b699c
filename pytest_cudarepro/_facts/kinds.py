"""The kinds of failure: the vocabulary that markers, diagnosis and verdicts share.

A new kind is one line of `Kind`, and one of the sets beneath it if it is an error of CUDA's.
"""

from __future__ import annotations

from enum import Enum


class Kind(Enum):
    """What sort of failure it is.

    The order counts where one line of text has the words of several kinds. The line then gets the
    first of them, because the later ones tend to wrap the earlier.
    """

    SANITIZER_FINDING = "sanitizer-finding"
    RACE = "race"
    HARDWARE_FAULT = "hardware-fault"
    ILLEGAL_MEMORY_ACCESS = "illegal-memory-access"
    MISALIGNED_ADDRESS = "misaligned-address"
    ILLEGAL_INSTRUCTION = "illegal-instruction"
    LAUNCH_FAILURE = "launch-failure"
    DEVICE_SIDE_ASSERT = "device-side-assert"
    CONTEXT_LOST = "context-lost"
    INVALID_CONFIGURATION = "invalid-configuration"
    HOST_OUT_OF_MEMORY = "host-out-of-memory"
    OUT_OF_MEMORY = "out-of-memory"
    DEVICE_UNAVAILABLE = "device-unavailable"
    NO_KERNEL_IMAGE = "no-kernel-image"
    DRIVER_MISMATCH = "driver-mismatch"
    FORK_AFTER_INIT = "fork-after-init"
    INVALID_ARGUMENT = "invalid-argument"
    CUBLAS_ERROR = "cublas-error"
    CUDNN_ERROR = "cudnn-error"
    STOPPED = "stopped"
    RENDEZVOUS_ERROR = "rendezvous-error"
    HANG = "hang"
    COLLECTIVE_TIMEOUT = "collective-timeout"
    PEER_LOST = "peer-lost"
    CUDA_ERROR = "cuda-error"
    NCCL_ERROR = "nccl-error"
    EXCEPTION = "exception"
    CRASH = "crash"
    WRONG_RESULT = "wrong-result"

    def __str__(self) -> str:
        return self.value

    @property
    def loses_context(self) -> bool:
        """Whether every later CUDA call of the process fails too."""
        return self in _CONTEXT_LOST

    @property
    def is_cuda(self) -> bool:
        return self in _CONTEXT_LOST or self in _CONTEXT_KEPT

    @property
    def meets_a_lost_context(self) -> bool:
        """Whether a process can get this merely because it has lost its context."""
        return self.is_cuda or self in (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR, Kind.NCCL_ERROR)

    @property
    def is_of_python(self) -> bool:
        """Whether it is an exception of which no more is known than its type."""
        return self in (Kind.EXCEPTION, Kind.WRONG_RESULT)

    @property
    def is_collateral(self) -> bool:
        """Whether a rank gets this from what another rank did, or failed to do."""
        return self in (Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)

    @property
    def is_of_waiting(self) -> bool:
        """Whether it says only that some rank has waited in vain."""
        return self is Kind.HANG or self.is_collateral


_CONTEXT_LOST = {
    Kind.ILLEGAL_MEMORY_ACCESS,
    Kind.MISALIGNED_ADDRESS,
    Kind.ILLEGAL_INSTRUCTION,
    Kind.LAUNCH_FAILURE,
    Kind.DEVICE_SIDE_ASSERT,
    Kind.CONTEXT_LOST,
    Kind.HARDWARE_FAULT,
}
_CONTEXT_KEPT = {
    Kind.INVALID_ARGUMENT,
    Kind.INVALID_CONFIGURATION,
    Kind.OUT_OF_MEMORY,
    Kind.DEVICE_UNAVAILABLE,
    Kind.NO_KERNEL_IMAGE,
    Kind.DRIVER_MISMATCH,
    Kind.FORK_AFTER_INIT,
    Kind.CUDA_ERROR,
}
