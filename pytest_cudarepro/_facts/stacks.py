"""The Python stacks of a process, and the native frames of its crash.

They come from `faulthandler`'s text or from live frames. Either is read once, into a `Stacks`.
"""

from __future__ import annotations

import ast
import linecache
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from types import FrameType

from pytest_cudarepro._util import places

FATAL_SIGNALS = {
    "Aborted": signal.SIGABRT,
    "Bus error": getattr(signal, "SIGBUS", signal.SIGSEGV),
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}
END_OF_NATIVE_FRAMES = "End of the native frames"

_FATAL = re.compile(f"Fatal Python error: ({'|'.join(FATAL_SIGNALS)})")
_NATIVE_FRAME = re.compile(r"^(\S.*?) ?\[(0x[0-9a-f]+)\]$", re.MULTILINE)
_THREAD = re.compile(
    r"^(Current thread|Thread|Stack) (?:0x.*|\(most recent call first\):)$", re.MULTILINE
)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")

_HARNESS = re.compile(
    r"/(_pytest|pluggy|pytest_cudarepro/_isolation)/|/_compat/(hypothesis|python)_api\.py$"
)
_OUR_CHECKS = re.compile(r"/pytest_cudarepro/(_inprocess/checks/\w+|_compat/torch_api)\.py$")
_WATCHER = re.compile(
    r"/pytest_cudarepro/(_inprocess/(?!checks/)|_util/announced\.py$"
    r"|_compat/((dispatch|children|ray|trace|training|triton|work)_api|patching)\.py$)"
)
_DISTRIBUTED = "/torch/distributed/"
_TORCH_WRAPPERS = ("wrapper", "wait", "decorate_context")
_SIGNS_OF_A_WAIT = re.compile(r"wait|is_completed|synchronize|backward")
_LOCKS = re.compile(r"/(?:threading|queue)\.py$")
_FILES_OF_PROCESS_WAITS = re.compile(
    r"/(?:subprocess|selectors|socket|ssl|multiprocessing/\w+|futures/_base|_backends/sync"
    r"|zmq/sugar/\w+|ray/_private/worker|data/dataloader|agent/server/api|_jobs/\w+)\.py$"
)
_CODE_OF_PROCESS_WAITS = re.compile(
    r"\.(?:recv\w*|read|readlines?|accept|select|poll|connect)\(|\bos\.(?:system|wait\w*)\("
    r"|\bin \w+\.stdout\b"
)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    """0 where it is not known."""
    function: str
    code: str = ""
    """The line's source, where the file is on this machine."""


Thread = tuple[Frame, ...]
"""The frames of one thread, innermost first."""


@dataclass(frozen=True, kw_only=True)
class Stacks:
    """Where a process is, and what its main thread is doing there."""

    threads: tuple[Thread, ...] = ()
    """The one that does its work, and then the user's others, without pytest's frames or ours."""
    where: str | None = None
    """The user's line in the thread that crashed, or else in the first thread that has one."""
    fatal_signal: int | None = None
    native_frames: tuple[str, ...] = ()
    """From the one that crashed out to the interpreter, each as `library(symbol+offset)`."""
    collective: str | None = None
    """The function of torch.distributed that it is in."""
    is_idle: bool = False
    """It sleeps, or waits in the standard library, and so is in no collective."""
    may_wait: bool = True
    """False if its code shows that it is not waiting for a call that it has started earlier."""
    waits_on_a_handle: bool = False
    """It is in the native `wait` of some object, such as the handle of a call."""
    waits_in_a_store: bool = False
    waits_for_a_process: bool = False
    """It waits for another process outside any collective: for its end, a message or a reply."""
    busy_at: str | None = None
    """The user's line in the first thread that waits for no other process."""
    is_finishing_gpu_work: bool = False
    """It is in the plugin's own wait for the GPU, after a phase of the test."""
    is_making_group: bool = False
    """It is in the `process_group` fixture."""

    @property
    def only_polls(self) -> bool:
        """Whether the only sign that it waits for a process is a sleep in a loop."""
        return any(_sleeps(frame) for thread in self.threads[:1] for frame in thread[:1])

    @property
    def has_no_source(self) -> bool:
        """Whether it is a program given by `python -c`, whose lines say nothing of what it does."""
        outermost = [frame.file for thread in self.threads[:1] for frame in thread[-2:]]
        is_a_worker = any("/multiprocessing/" in file for file in outermost)
        return self.where is None and outermost[-1:] == ["<string>"] and not is_a_worker

    @property
    def awaits_a_task(self) -> bool:
        """Whether it is a worker of Ray that has nothing to do."""
        return any(_is_rays_loop(frame) for thread in self.threads[:1] for frame in thread[:1])

    @classmethod
    def of_dump(cls, dump: str, test_file: Path | None = None, *, is_local: bool = True) -> Stacks:
        """What `faulthandler` has written. The source files are read only if it `is_local`."""
        crashes = list(_FATAL.finditer(dump))
        # Taking the stacks of a ruined process can end in a second crash.
        text = dump
        if len(crashes) > 1:
            text = dump[: crashes[1].start()]
        _, *parts = _THREAD.split(text)
        threads: list[Thread] = []
        crashed: Thread = ()
        for title, body in zip(parts[::2], parts[1::2], strict=True):
            thread = _parse_frames(body, test_file)
            threads.insert(0, thread)  # the main thread is written last
            if crashes and title != "Thread":
                crashed = thread
        stacks = cls.of_threads(threads, test_file, is_local=is_local)
        return replace(
            stacks,
            where=_users_line([_users_part(crashed)], test_file) or stacks.where,
            fatal_signal=fatal_signal(dump),
            native_frames=_native_frames(dump),
        )

    @classmethod
    def of_threads(
        cls, threads: Sequence[Thread], test_file: Path | None = None, *, is_local: bool = True
    ) -> Stacks:
        """`threads` are whole, and the main thread is the first."""
        if not threads:
            return cls()
        whole_main, *others = threads
        own = [_users_part(whole_main)]
        own += [_users_part(thread) for thread in others if _is_the_users(thread)]
        if own[0] and _is_rays_loop(own[0][0]):
            # An actor with threads, or with any async method, runs its tasks beside that loop.
            own.sort(key=lambda thread: _users_line([thread], test_file) is None)
        if is_local:
            own = [tuple(map(_with_code, thread)) for thread in own]
        main = own[0]
        innermost = next(iter(main), Frame("", 0, ""))
        is_in_library = places.is_standard_library(innermost.file)
        return cls(
            threads=tuple(own),
            where=_users_line(own, test_file),
            collective=_collective_in(main),
            is_idle=is_in_library or _sleeps(innermost) or _is_rays_loop(innermost),
            waits_for_a_process=_waits_for_a_process(main),
            busy_at=_busy_line(own, test_file),
            may_wait=_may_wait(main),
            waits_on_a_handle=".wait(" in innermost.code and not is_in_library,
            waits_in_a_store=bool(re.search(r"store\.(get|wait)\(", innermost.code)),
            is_finishing_gpu_work=any(_OUR_CHECKS.search(frame.file) for frame in whole_main[:1]),
            is_making_group=any(
                frame.function == "cudarepro_process_group" for frame in whole_main
            ),
        )


def frames_from(innermost: FrameType | None) -> Thread:
    """A live thread as plain data. Keeping its real frames would keep their tensors and groups."""
    frames = []
    frame = innermost
    while frame is not None:
        frames.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(frames)


def fatal_signal(dump: str) -> int | None:
    """The signal of the first crash in a dump, which may still be arriving."""
    crash = _FATAL.search(dump)
    if crash is None:
        return None
    return FATAL_SIGNALS[crash[1]]


def _parse_frames(text: str, test_file: Path | None) -> Thread:
    frames = []
    for escaped_file, line, function in _FRAME.findall(text):
        file = _unescape(escaped_file)
        # faulthandler cuts a name after 500 characters.
        if test_file and file.endswith("...") and str(test_file).startswith(file[:-3]):
            file = str(test_file)
        frames.append(Frame(file, int(line.strip("?") or 0), _unescape(function)))
    return tuple(frames)


def _unescape(text: str) -> str:
    """faulthandler escapes all but ASCII."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


def _native_frames(dump: str) -> tuple[str, ...]:
    frames = _NATIVE_FRAME.findall(dump)
    # Each signal handler is called from one place in libc, and the crash lies beyond the last.
    in_libc = next((address for name, address in frames if "/libc." in name), None)
    handlers = [position for position, (_, address) in enumerate(frames) if address == in_libc]
    if not handlers:
        return ()
    names = [name for name, _ in frames[handlers[-1] + 1 :]]
    return tuple(takewhile(lambda name: "_PyEval_EvalFrame" not in name, names))


def is_of_the_watcher(file: str) -> bool:
    return bool(_WATCHER.search(file))


def _is_the_users(thread: Thread) -> bool:
    """Whether the user's code has started the thread, and neither pytest nor the plugin."""
    if any(frame.file.endswith("/pytest_cudarepro/_capture/run/output.py") for frame in thread):
        return False
    return not thread or not (_is_of_the_harness(thread[-1]) or is_of_the_watcher(thread[-1].file))


def _is_of_the_harness(frame: Frame) -> bool:
    return bool(_HARNESS.search(frame.file) or _OUR_CHECKS.search(frame.file))


def _users_part(thread: Thread) -> Thread:
    """The frames inside the test, without those through which the watcher passes each call on."""
    kept: list[Frame] = []
    for frame in thread:
        if _is_of_the_harness(frame):
            break
        if not is_of_the_watcher(frame.file):
            kept.append(frame)
        elif kept and kept[-1].file.endswith("/torch/_ops.py"):
            kept.pop()
    return tuple(kept)


def _with_code(frame: Frame) -> Frame:
    return replace(frame, code=linecache.getline(frame.file, frame.line).strip())


def _users_line(threads: Sequence[Thread], test_file: Path | None) -> str | None:
    lines = [(frame.file, frame.line) for thread in threads for frame in thread]
    return places.location(lines, test_file)


def _sleeps(frame: Frame) -> bool:
    return bool(re.search(r"\bsleep\(", frame.code))


def _is_rays_loop(frame: Frame) -> bool:
    return frame.function == "main_loop" and frame.file.endswith("_private/worker.py")


def _waits_for_a_process(thread: Thread) -> bool:
    for frame in thread:
        if not _LOCKS.search(frame.file):  # which only say that their caller waits
            is_known = _FILES_OF_PROCESS_WAITS.search(frame.file)
            return bool(is_known or _CODE_OF_PROCESS_WAITS.search(frame.code) or _polls(frame))
    return False


@lru_cache(maxsize=64)  # a rank that sleeps is sampled twice a second, and this parses its file
def _polls(frame: Frame) -> bool:
    """Whether it sleeps in a loop that something else can end, as until a server answers."""
    if not _sleeps(frame):
        return False
    with suppress(SyntaxError, ValueError, RecursionError):
        for loop in ast.walk(ast.parse("".join(linecache.getlines(frame.file)))):
            if not isinstance(loop, ast.While | ast.For):
                continue
            if loop.lineno <= frame.line <= (loop.end_lineno or 0) and _can_be_left(loop):
                return True
    return False


def _can_be_left(loop: ast.While | ast.For) -> bool:
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        return True
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))


def _busy_line(threads: Sequence[Thread], test_file: Path | None) -> str | None:
    """A server's main thread waits for requests, while another thread is stuck in one."""
    main, *others = threads
    busy = []
    if not (_waits_for_a_process(main) or _collective_in(main)):
        busy.append(main)
    for thread in others:
        distances = {places.distance_from_user(frame.file) for frame in thread}
        if places.PROJECT in distances and not _waits_for_a_process(thread):
            busy.append(thread)
    return _users_line(busy, test_file)


def _collective_in(thread: Thread) -> str | None:
    inside = takewhile(lambda frame: _DISTRIBUTED in frame.file, thread)
    functions = [frame.function for frame in inside if frame.function not in _TORCH_WRAPPERS]
    if not functions or "<module>" in functions:  # or it only imports
        return None
    return functions[0]


def _may_wait(thread: Thread) -> bool:
    """Whether anything hints at a wait, from the innermost frame out to the project's line."""
    for frame in thread:
        if _DISTRIBUTED in frame.file or _SIGNS_OF_A_WAIT.search(frame.code):
            return True
        if places.distance_from_user(frame.file) == places.PROJECT:
            return not frame.code
    return True
