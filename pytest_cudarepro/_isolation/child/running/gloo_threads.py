"""Keeping gloo's network threads from stalling a sweep on a machine with few cores.

Such a thread wakes when data arrive, and tries a lock without waiting (`Pair::handleEvents` in
gloo). If it has taken the core from the thread that holds that lock, it tries again and again until
its time slice ends, which takes twenty times as long as a small collective. Linux does not let a
thread with the policy `SCHED_BATCH` take a core as it wakes, and gives it the same share of time.
"""

from __future__ import annotations

from pytest_cudarepro._util import processes
from pytest_cudarepro._util.unpatched import os

_NAME = b"gloo_tcp_loop"


class GlooThreads:
    """The network threads of this process's gloo groups. No other thread is changed."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._changed: set[int] = set()

    def make_patient(self) -> None:
        """Call this again whenever a group may have been made."""
        threads = _threads()
        for thread in threads - self._seen:
            is_gloos = processes.name_of_thread(thread) == _NAME
            if is_gloos and _change_policy(thread, os.SCHED_OTHER, os.SCHED_BATCH):
                self._changed.add(thread)
        self._seen = threads

    def restore(self) -> None:
        for thread in self._changed & _threads():
            _change_policy(thread, os.SCHED_BATCH, os.SCHED_OTHER)


def _threads() -> set[int]:
    with processes.ignoring_os_errors():  # the test may have used up its descriptors
        return processes.thread_ids()
    return set()


def _change_policy(thread: int, old: int, new: int) -> bool:
    """Whether it was changed. A policy that the user has chosen stays."""
    with processes.ignoring_os_errors():  # the thread has ended, or a sandbox has only one policy
        if os.sched_getscheduler(thread) == old:
            os.sched_setscheduler(thread, new, os.sched_param(0))
            return True
    return False
