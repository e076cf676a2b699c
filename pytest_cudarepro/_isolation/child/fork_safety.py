"""Making a fork behave like a fresh process, and telling when it could not."""

from __future__ import annotations

import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._inprocess.checks import cuda_driver
from pytest_cudarepro._isolation.child.ending.shutdown import Shutdown
from pytest_cudarepro._isolation.child.inherited.randomness import Generators
from pytest_cudarepro._isolation.child.inherited.temporaries import Temporaries
from pytest_cudarepro._isolation.protocol.messages import EVERY_VARIABLE, Variables
from pytest_cudarepro._util import places, processes
from pytest_cudarepro._util.unpatched import fcntl, os, traceback


def set_variables(variables: Variables) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def noting_variables() -> Iterator[set[str]]:
    """Gives the names that Python code sets or looks up in the environment, even in vain.

    `EVERY_VARIABLE` is among them if the user's code has gone through all.
    """
    names: set[str] = set()

    def noting(method: Callable[..., object]) -> Callable[..., object]:
        def note(environ: object, name: str, *value: str) -> object:
            names.add(name)
            return method(environ, name, *value)

        return note

    list_names = type(os.environ).__iter__

    def note_all(environ: Any) -> Iterator[str]:
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(filterfalse(_is_of_python, callers), "<none>")
        if places.distance_from_user(caller) != places.FRAMEWORK:
            names.add(EVERY_VARIABLE)
        return list_names(environ)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(os.environ), "__iter__", note_all)
        for method in ("__getitem__", "__setitem__", "__delitem__"):
            patch.setattr(type(os.environ), method, noting(getattr(type(os.environ), method)))
        yield names


def _is_of_python(file: str) -> bool:
    return file.startswith("<frozen") or places.is_standard_library(file)


def values_of(names: Iterable[object]) -> Variables:
    return {name: os.environ.get(name) for name in names if isinstance(name, str)}


def cuda_started() -> bool:
    """Whether anything has called `cuInit`, even in vain. torch's own flag misses most callers."""
    if torch_api.cuda_in_use() or cuda_driver.is_started():
        return True
    with suppress(OSError):
        names = Path("/proc/self/task").glob("*/comm") if cuda_driver.load() else ()
        return any(name.read_bytes().startswith(b"cuda0") for name in names)
    return False


class Inheritance:
    """What the imports of a template and its collector leave to their forks.

    Make this right after `import torch`.
    """

    def __init__(self) -> None:
        self.shutdown = Shutdown()
        self.temporaries = Temporaries()
        self._generators = Generators()

    @contextmanager
    def importing(self, seed: str, folder: Path) -> Iterator[None]:
        with self._generators.watching_imports(seed), self.temporaries.watching_imports(folder):
            yield

    def renew(self, seed: str) -> None:
        """Make it what this process would have, had it done those imports itself."""
        self._generators.reseed(seed)
        self.temporaries.restore()


class Fitness:
    """Watches what starting pytest and importing a test module do to this process."""

    def __init__(self) -> None:
        self._threads = set(os.listdir("/proc/self/task"))
        self._descriptors = set(os.listdir("/proc/self/fd"))

    def has_new_threads(self) -> bool:
        return bool(set(os.listdir("/proc/self/task")) - self._threads)

    def problem(self) -> tuple[str, str] | None:
        """What makes this process unfit to fork ranks from, and the remedy."""
        if cuda_started():
            return (
                "starts CUDA",
                "move GPU work into fixtures, and use the gpu marker in place of queries such as"
                " get_device_properties()",
            )
        if self.has_new_threads():
            return "starts threads", "move tensor work and thread pools into fixtures"
        if processes.children():
            return "starts a process", "start it in a fixture"
        if any(map(_has_read_position, set(os.listdir("/proc/self/fd")) - self._descriptors)):
            return "leaves a file or socket open", "open it in a fixture"
        return None


def _has_read_position(descriptor: str) -> bool:
    """Whether ranks that shared this descriptor would take each other's input."""
    try:
        mode = os.fstat(int(descriptor)).st_mode
        readable = fcntl.fcntl(int(descriptor), fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    except OSError:
        return False
    return readable and not stat.S_ISCHR(mode)
