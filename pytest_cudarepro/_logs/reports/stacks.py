"""The stacks of one process, as `py-spy dump` or `faulthandler` prints them."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from functools import lru_cache

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.stacks import Frame
from pytest_cudarepro._logs import frames, labels
from pytest_cudarepro._logs.reports.report import Report

KEYWORDS = ("python", "thread", "timeout")
_PROCESS = re.compile(r"Process (\d{1,9}): (.*)")
_PYTHON = re.compile(r"Python v\d[\w.+]* \(")
_SPIED_THREAD = re.compile(r'Thread (?:\d+|0x\w+) \((?:idle|active|active\+gil|gil)\)(?:: "(.*)")?')
_SPIED_FRAME = re.compile(
    r"(?!.*: )(?P<function>\S+|.*(?:::|<).*) \((?P<file><[^<>]+>|\S+?)(?::(?P<line>\d{1,7}))?\)$"
)
_LOCALS = re.compile(r"(?:Arguments|Locals)::?$")
_LOCAL = re.compile(r" {12}\w+: ")
_ALARM = re.compile(r"Timeout \(\d+:\d\d:[\d.]+\)!")
_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+) .*\(most recent call first\)")
_FRAME = re.compile(r'File "(?P<file>[^"]+)", line (?P<line>\d{1,7}),? in (?P<function>\S+)')
_VARYING_PART = re.compile(r"\d+|^(ray::\w+).*")
_MOST_THREADS = 64
_MOST_FRAMES = 100


@dataclass(kw_only=True, eq=False)
class PrintedStacks(Report):
    pid: str = ""
    program: str = ""
    """Its command line, as far as the ranks of a job share that."""
    main_thread_id: str = ""
    """Only this tells the dumps of `faulthandler` from those of another process."""
    threads: list[list[Frame]] = field(default_factory=list)
    """The main thread is the first, and each has its innermost frame first."""
    _latest: list[Frame] = field(default_factory=list)

    @property
    def kind(self) -> Kind | None:
        return Kind.HANG if any(self.threads) else None

    @property
    def lacks_its_main_thread(self) -> bool:
        functions = [frame.function for frame in self.threads[0]]
        return not functions or "_bootstrap_inner" in functions

    def is_own(self, frame: Frame) -> bool:
        return frames.is_own(frame.file)

    def _begin_thread(self, *, is_main: bool) -> None:
        self._latest = []
        self.threads.insert(0 if is_main else len(self.threads), self._latest)
        del self.threads[_MOST_THREADS:]

    def _add_frame(self, frame: re.Match[str] | None) -> bool:
        if frame and len(self._latest) < _MOST_FRAMES:
            self._latest.append(_shared_frame(frame["file"], frame["line"], frame["function"]))
        return frame is not None


@dataclass(kw_only=True, eq=False)
class SpiedStacks(PrintedStacks):
    _has_a_main_thread: bool = False
    _is_in_locals: bool = False

    @classmethod
    def begun_by(cls, body: str, line_before: str) -> SpiedStacks | None:
        if _SPIED_THREAD.match(body):  # the paste lacks the heading
            return cls(heading=body)
        process = _PYTHON.match(body) and _PROCESS.search(line_before)
        if not process:
            return None
        title = process[2].strip()
        return cls(
            heading=process[0].strip(),
            pid=process[1],
            program=_VARYING_PART.sub(r"\1", title),
            label=labels.label_in_title(title),
        )

    def take(self, body: str, whole: str) -> bool:
        if thread := _SPIED_THREAD.match(body):
            is_main = thread[1] == "MainThread"
            if is_main and self._has_a_main_thread:
                return False
            self._has_a_main_thread |= is_main
            self._begin_thread(is_main=is_main)
            return True
        if _PYTHON.match(body) or _PROCESS.match(body):
            return not self.threads
        if _LOCALS.match(body) or (self._is_in_locals and _LOCAL.search(whole)):
            self._is_in_locals = True
            return True
        self._is_in_locals = False
        return self._add_frame(_SPIED_FRAME.match(body))

    def is_own(self, frame: Frame) -> bool:
        """py-spy gives a path from the folder that it was imported from, and native frames too."""
        package = frame.file.partition("/")[0].removesuffix(".py")
        is_a_framework = package in ("torch", "ray") or package in sys.stdlib_module_names
        return frame.file.endswith(".py") and not is_a_framework and super().is_own(frame)


class FaulthandlerStacks(PrintedStacks):
    """Those of a process that goes on. `tracebacks.py` follows the stack of a crash."""

    @classmethod
    def begun_by(cls, body: str, pid: str) -> FaulthandlerStacks | None:
        return cls(heading=body, pid=pid) if _ALARM.match(body) or _THREAD.match(body) else None

    def take(self, body: str, whole: str) -> bool:
        if _ALARM.match(body):
            return not self.threads
        if thread := _THREAD.match(body):
            # The main thread is printed last, so a thread after it is the next process's.
            if self._latest and self._latest[-1].function in ("<module>", "_run_module_as_main"):
                return False
            self._begin_thread(is_main=True)
            self.main_thread_id = thread[1]
            return True
        return self._add_frame(_FRAME.match(body))


@lru_cache(maxsize=4096)  # the ranks of a job have mostly the same frames
def _shared_frame(file: str, line: str | None, function: str) -> Frame:
    return Frame(file, int(line or 0), function)
