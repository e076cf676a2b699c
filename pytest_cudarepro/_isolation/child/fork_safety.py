"""Making a fork behave like a fresh process, and telling when it could not."""

from __future__ import annotations

import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._inprocess.checks import cuda_driver
from pytest_cudarepro._isolation.child.ending.shutdown import Shutdown
from pytest_cudarepro._isolation.child.inherited.randomness import Generators
from pytest_cudarepro._isolation.child.inherited.temporaries import Temporaries
from pytest_cudarepro._isolation.protocol.messages import EVERY_VARIABLE, Variables
from pytest_cudarepro._util import places, processes
from pytest_cudarepro._util.unpatched import fcntl, os, traceback

_TQDM = "/tqdm/utils.py"
"""torch imports it where it is installed. It goes through all variables, but only for `TQDM_*`."""


def set_variables(variables: Variables) -> None:
    """Put these variables into the environment. One whose value is `None` is removed."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def noting_variables() -> Iterator[set[str]]:
    """Gather the names that Python code sets or looks up in the environment, even in vain.

    `EVERY_VARIABLE` is among them if the user's code has gone through all.
    """
    names: set[str] = set()
    environ_class = type(os.environ)
    list_names = environ_class.__iter__

    def noting(method: Callable[..., object]) -> Callable[..., object]:
        def note(environ: object, name: str, *value: str) -> object:
            names.add(name)
            return method(environ, name, *value)

        return note

    def note_all(environ: Any) -> Iterator[str]:
        caller = _first_file_outside_python(sys._getframe(1))
        if places.distance_from_user(caller) != places.FRAMEWORK and not caller.endswith(_TQDM):
            names.add(EVERY_VARIABLE)
        return list_names(environ)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(environ_class, "__iter__", note_all)
        for method in ("__getitem__", "__setitem__", "__delitem__"):
            patch.setattr(environ_class, method, noting(getattr(environ_class, method)))
        yield names


def _first_file_outside_python(innermost: FrameType) -> str:
    """The file of the nearest caller that is not part of the standard library."""
    for frame, _ in traceback.walk_stack(innermost):
        file = frame.f_code.co_filename
        if not file.startswith("<frozen") and not places.is_standard_library(file):
            return file
    return "<none>"


def values_of(names: Iterable[object]) -> Variables:
    """The present values of the names that `noting_variables` has gathered."""
    return {name: os.environ.get(name) for name in names if isinstance(name, str)}


def cuda_started() -> bool:
    """Whether anything has called `cuInit`, even in vain. torch's own flag misses most callers."""
    if torch_api.cuda_in_use() or cuda_driver.is_started():
        return True
    with suppress(OSError):
        if cuda_driver.load():
            return _has_a_thread_of_the_driver()
    return False


def _has_a_thread_of_the_driver() -> bool:
    names = map(processes.name_of_thread, processes.thread_ids())
    return any(name.startswith(b"cuda0") for name in names)


class Inheritance:
    """What the imports of a template and its collector leave to their forks.

    The template makes it right after `import torch`, and every fork has a copy. The template and
    the collector each do their further imports within `importing`. A rank then calls `renew` once,
    and at last ends through `shutdown`.
    """

    def __init__(self) -> None:
        self.shutdown = Shutdown()
        self.temporaries = Temporaries()
        self._generators = Generators()

    @contextmanager
    def importing(self, seed: str, folder: Path) -> Iterator[None]:
        """Note the generators and temporary files that imports make. Copies go into `folder`."""
        with self._generators.watching_imports(seed), self.temporaries.watching_imports(folder):
            yield

    def renew(self, seed: str) -> None:
        """Give this process what it would have, had it done those imports itself."""
        self._generators.reseed(seed)
        self.temporaries.restore()


class ImportProblem(NamedTuple):
    """Why no rank can be forked from a process, in words for the user."""

    what: str
    """It completes the sentence "Importing the module ..."."""
    remedy: str | None
    """`None` where the user need not be told, as each rank will report the problem itself."""


class Fitness:
    """A check of whether a collector is still fit to be forked after its imports.

    Make it before pytest starts. It compares the process with how it was then.
    """

    def __init__(self) -> None:
        self._threads = processes.thread_ids()
        self._descriptors = _open_descriptors()

    def has_new_threads(self) -> bool:
        return bool(processes.thread_ids() - self._threads)

    def problem(self) -> ImportProblem | None:
        if cuda_started():
            return ImportProblem(
                what="starts CUDA",
                remedy=(
                    "move GPU work into fixtures, and use the gpu marker in place of queries"
                    " such as get_device_properties()"
                ),
            )
        if self.has_new_threads():
            return ImportProblem(
                what="starts threads", remedy="move tensor work and thread pools into fixtures"
            )
        if processes.children():
            return ImportProblem(what="starts a process", remedy="start it in a fixture")
        for descriptor in _open_descriptors() - self._descriptors:
            if _has_read_position(int(descriptor)):
                return ImportProblem(
                    what="leaves a file or socket open", remedy="open it in a fixture"
                )
        return None


def _open_descriptors() -> set[str]:
    return set(os.listdir("/proc/self/fd"))


def _has_read_position(descriptor: int) -> bool:
    """Whether ranks that shared this descriptor would take each other's input."""
    try:
        mode = os.fstat(descriptor).st_mode
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    except OSError:  # it was the one through which the descriptors were listed
        return False
    return access != os.O_WRONLY and not stat.S_ISCHR(mode)
