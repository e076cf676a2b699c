"""All use of multiprocessing's private API to make a fork what it would have spawned.

Together, these functions do what `spawn._main` and `BaseProcess._bootstrap` do in a real child.
`Handover` does the parent's part.
"""

from __future__ import annotations

import io
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from multiprocessing import process, reduction, resource_tracker, spawn, util
from multiprocessing.context import set_spawning_popen
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

from pytest_cudarepro._util.unpatched import fcntl, os, pickle


def preparation() -> dict[str, Any]:
    """What this process would tell a child that it spawns, such as its main module."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    data = spawn.get_preparation_data("")
    multiprocessing.set_start_method(chosen, force=True)  # asking has fixed the default
    return data | {"authkey": bytes(data["authkey"])}  # its own type refuses to be pickled


@contextmanager
def being_spawned(
    of_parent: Mapping[str, Any],
    *,
    name: str,
    method: str,
    folder: Path,
    import_path: Sequence[str],
    argv: Sequence[str],
) -> Iterator[None]:
    """Go around the imports of a new child. `of_parent` is its parent's `preparation`."""
    own = {
        "name": name,
        "start_method": method,
        "dir": str(folder),
        "sys_path": list(import_path),
        "sys_argv": list(argv),
    }
    flags = vars(process.current_process())
    flags["_inheriting"] = True  # multiprocessing then refuses to start processes on import
    try:
        spawn.prepare({**of_parent, **own})
        yield
    finally:
        del flags["_inheriting"]


def become_child(name: str, method: str, *, is_daemon: bool) -> None:
    """Make `current_process()` and `parent_process()` say what they would in a child."""
    context: Any = multiprocessing.get_context(method)
    # The parent counts as alive for as long as this pipe is open.
    sentinel, _never_closed = os.pipe()
    names = vars(process)
    names["_current_process"] = context.Process(name=name, daemon=is_daemon)
    names["_parent_process"] = names["_ParentProcess"]("MainProcess", os.getppid(), sentinel)


def end_as_child() -> None:
    """Do what a child does when its target returns: run its finalizers, and join its children."""
    vars(util)["_exit_function"]()


class _Descriptor(NamedTuple):
    """Another process's descriptor, which is opened again through `/proc`. No socket can be."""

    pid: int
    number: int
    flags: int

    def detach(self) -> int:
        """multiprocessing calls this as it unpickles what holds the descriptor."""
        return os.open(f"/proc/{self.pid}/fd/{self.number}", self.flags)


class Handover:
    """Pickles processes as `popen_spawn_posix.Popen` does, for ranks that are not its children.

    Queues, locks and shared tensors can be pickled only while multiprocessing has a "spawning
    Popen", which they ask to pass their descriptors on. This object takes that part. It keeps the
    descriptors open until its `with` block ends, so the ranks must run within that.
    """

    def __init__(self, check: Callable[[object], None]) -> None:
        """`check` sees each object that is not of a built-in type, before it is pickled."""
        self.modules: set[str] = set()
        """Those of the functions and classes that the pickles name."""
        self._check = check
        self._kept: dict[object, _Descriptor] = {}

    def __enter__(self) -> Handover:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._kept.values():
            os.close(descriptor.number)

    def pickled(self, child: process.BaseProcess) -> bytes:
        """The pickle for `take_over`. Raises `OSError` if a descriptor cannot be passed on."""
        tracker = resource_tracker.getfd()
        assert tracker is not None
        file = io.BytesIO()
        pickle.dump(self.DupFd(tracker), file)
        set_spawning_popen(cast(Any, self))
        try:
            _NotingPickler(file, self._note).dump(child)
        finally:
            set_spawning_popen(None)
        return file.getvalue()

    def duplicate_for_child(self, number: int) -> int:
        return number

    def DupFd(self, number: int) -> _Descriptor:
        flags = fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK)
        status = os.fstat(number)
        key = status.st_dev, status.st_ino, flags
        if key not in self._kept:
            # Opening it here shows, before any rank starts, that the ranks can do so too.
            original = _Descriptor(pid=os.getpid(), number=number, flags=flags)
            self._kept[key] = original._replace(number=original.detach())
        return self._kept[key]

    def _note(self, value: object) -> None:
        self._check(value)
        if isinstance(value, type | FunctionType):
            self.modules.add(value.__module__)


class _NotingPickler(reduction.ForkingPickler):
    def __init__(self, file: io.BytesIO, note: Callable[[object], None]) -> None:
        super().__init__(file)
        self._note = note

    def reducer_override(self, value: object) -> Any:
        self._note(value)
        return NotImplemented


def take_over(pickled: bytes) -> process.BaseProcess:
    """Become the process that a `Handover` has pickled, and return it to be run."""
    file = io.BytesIO(pickled)
    # A tracker of its own would remove the parent's shared memory when this process ends.
    vars(resource_tracker)["_resource_tracker"]._fd = pickle.load(file).detach()
    child: process.BaseProcess = pickle.load(file)
    vars(process)["_current_process"] = child
    return child
