"""What Linux says of this process's memory, and does with it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from pytest_cudarepro._util.unpatched import ctypes, os

_HUGE_PAGE_BYTES = 1 << 21
_MOST_HUGE_PAGES = 256
_MADV_COLLAPSE = 25
"""From `<asm-generic/mman-common.h>`. Linux has it from 6.1 on."""
_ANONYMOUS_MAPPING = re.compile(r"^(\w+)-(\w+) rw-p \w+ \S+ 0 *(?:\[heap\])?$", re.MULTILINE)
"""A line of `/proc/self/maps` for private memory that can be written, and that has no file."""
_OOM_COUNTERS = (
    # The controller's name in `/proc/self/cgroup`, its mount, and the file with the count.
    ("memory", "/sys/fs/cgroup/memory", "memory.oom_control"),  # version 1 of control groups
    ("", "/sys/fs/cgroup", "memory.events"),  # version 2
)


def move_into_huge_pages() -> None:
    """Ask Linux to hold this process's own memory in huge pages. Before 6.1 this does nothing.

    A fork and its exit then have far fewer pages to count. But the memory is copied, so it is no
    longer shared with the process from which this one was forked.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    for address in islice(_whole_huge_pages(), _MOST_HUGE_PAGES):
        madvise(address, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)


def _whole_huge_pages() -> Iterator[int]:
    """The address of each huge page that lies wholly within an anonymous mapping."""
    for start, end in _ANONYMOUS_MAPPING.findall(_read("/proc/self/maps")):
        first_page = (int(start, 16) + _HUGE_PAGE_BYTES - 1) // _HUGE_PAGE_BYTES
        end_page = int(end, 16) // _HUGE_PAGE_BYTES
        for page in range(first_page, end_page):
            yield page * _HUGE_PAGE_BYTES


def kills_for_memory() -> int:
    """How many processes of this control group the OOM killer has ended. 0 if that is unknown."""
    for path in _counter_files():
        if count := re.search(r"(?m)^oom_kill (\d+)", _read(path)):
            return int(count[1])
    return 0


@cache
def _counter_files() -> list[str]:
    groups = _read("/proc/self/cgroup")
    paths = []
    for controller, mount, name in _OOM_COUNTERS:
        for group in re.findall(rf"(?m)^\d+:{controller}:(.*)", groups):
            paths.append(f"{mount}{group}/{name}")
            paths.append(f"{mount}/{name}")  # a container may have its own group mounted at the top
    return paths


def _read(path: str) -> str:
    """The text of a file, or nothing if it cannot be read. A test may have patched `open`."""
    chunks = []
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            while chunk := os.read(descriptor, 1 << 16):
                chunks.append(chunk)
        finally:
            os.close(descriptor)
    except OSError:
        return ""
    return b"".join(chunks).decode(errors="replace")
