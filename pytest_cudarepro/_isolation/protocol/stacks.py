"""Reading the Python stacks that `faulthandler` writes, and the native frames after them."""

from __future__ import annotations

import linecache
import re
import signal
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from pytest_cudarepro._facts.stacks import FATAL_SIGNALS
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome
from pytest_cudarepro._util import places

# A real-time signal, so that tests keep SIGUSR1 and SIGUSR2 for themselves.
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7

_FATAL = re.compile(f"Fatal Python error: ({'|'.join(FATAL_SIGNALS)})")
_NATIVE_FRAME = re.compile(r"^(\S.*?) ?\[(0x[0-9a-f]+)\]$", re.MULTILINE)
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")
_HARNESS = re.compile(
    r"/(_pytest|pluggy|pytest_cudarepro/_isolation)/|/_compat/(hypothesis|python)_api\.py$"
)
_OUR_CHECKS = re.compile(r"/pytest_cudarepro/(_inprocess/checks/\w+|_compat/torch_api)\.py$")
_NATIVE_WAIT = re.compile(r"\.wait\(|store\.get\(")
_TORCH_WRAPPERS = ("wrapper", "wait", "decorate_context")


@dataclass(frozen=True)
class Frame:
    file: str
    line: str
    function: str


def threads(dump: str, test_file: Path | None = None) -> list[list[Frame]]:
    """The main thread, then the test's others; each innermost first, without pytest's frames."""
    stacks = [
        [
            Frame(_restore(file, test_file), line, _restore(name))
            for file, line, name in _FRAME.findall(part)
        ]
        for part in _THREAD.split(_without_second_crash(dump))[1:]
    ]
    return [
        list(takewhile(_is_of_the_test, stack))
        for position, stack in enumerate(reversed(stacks))
        if position == 0 or not stack or _is_of_the_test(stack[-1])
    ]


def location(dump: str, test_file: Path) -> str | None:
    """The innermost line of the user's code, in the main thread if there is one."""
    frames = (frame for stack in threads(dump, test_file) for frame in stack)
    return places.location(((frame.file, frame.line) for frame in frames), test_file)


def fatal_signal(dump: str) -> int | None:
    """The first, as taking the stacks of a ruined process can end in a second crash."""
    found = _FATAL.search(dump)
    return FATAL_SIGNALS[found[1]] if found else None


def native_frames(dump: str) -> tuple[str, ...]:
    """From the one that crashed out to the interpreter, each as `library(symbol+offset)`."""
    frames = _NATIVE_FRAME.findall(dump)
    # Each signal handler is called from one place in libc, and the crash lies beyond the last.
    in_libc = next((address for name, address in frames if "/libc." in name), None)
    handlers = [number for number, (_, address) in enumerate(frames) if address == in_libc]
    names = (name for name, _ in frames[handlers[-1] + 1 :]) if handlers else ()
    return tuple(takewhile(lambda name: "_PyEval_EvalFrame" not in name, names))


def is_finishing_gpu_work(dump: str) -> bool:
    """Whether the main thread is in the plugin's own wait, after a phase of the test."""
    main = _FRAME.search(_THREAD.split(dump)[-1])
    return bool(main and _OUR_CHECKS.search(main[1]))


def is_making_group(outcome: RankOutcome) -> bool:
    return " in cudarepro_process_group\n" in outcome.stacks


def _without_second_crash(dump: str) -> str:
    crashes = list(_FATAL.finditer(dump))
    return dump[: crashes[1].start()] if len(crashes) > 1 else dump


def _is_of_the_test(frame: Frame) -> bool:
    return not (_HARNESS.search(frame.file) or _OUR_CHECKS.search(frame.file))


def _restore(text: str, whole: Path | None = None) -> str:
    """`faulthandler` escapes all but ASCII, and cuts a name after 500 characters."""
    text = _ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)
    is_cut = text.endswith("...") and whole is not None and str(whole).startswith(text[:-3])
    return str(whole) if is_cut else text


def collective_on_stack(dump: str) -> str | None:
    """The function of `torch.distributed` that the main thread is blocked in."""
    main = next(iter(threads(dump)), [])
    inside = takewhile(lambda frame: "/torch/distributed/" in frame.file, main)
    return next((frame.function for frame in inside if frame.function not in _TORCH_WRAPPERS), None)


def is_waiting(outcome: RankOutcome) -> bool:
    """Whether a rank is stuck in a collective."""
    recorded = outcome.snapshot and outcome.snapshot.collectives
    is_pending = any(collective.pending for collective in recorded or ())
    return outcome.stuck and (
        (is_pending and not _waits_for_something_else(outcome.stacks))
        or collective_on_stack(outcome.stacks) is not None
    )


def waits_for_a_peer(outcome: RankOutcome) -> bool:
    """Also where no recorder says so: in a store, or for a handle's `wait`."""
    file, code = _innermost_line(outcome.stacks)
    is_native_wait = _NATIVE_WAIT.search(code) and not places.is_standard_library(file)
    return is_waiting(outcome) or (outcome.stuck and bool(is_native_wait))


def waits_in_a_store(dump: str) -> bool:
    return bool(re.search(r"store\.(get|wait)\(", _innermost_line(dump)[1]))


def _waits_for_something_else(dump: str) -> bool:
    """As a rank can do after it has started a collective that it has not yet waited for."""
    file, code = _innermost_line(dump)
    return places.is_standard_library(file) or bool(re.search(r"\bsleep\(", code))


def _innermost_line(dump: str) -> tuple[str, str]:
    """The main thread's file, and the source of its line."""
    main = next(iter(threads(dump)), [])
    if not (main and main[0].line.isdigit()):
        return "", ""
    return main[0].file, linecache.getline(main[0].file, int(main[0].line))
