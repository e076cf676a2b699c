"""Reading the Python stacks that `faulthandler` writes."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from pytest_cudarepro._isolation.outcome import RankOutcome

# A real-time signal, so that tests keep SIGUSR1 and SIGUSR2 for themselves.
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(r"/(_pytest|pluggy|pytest_cudarepro/_(isolation|sweeps))/")
_TORCH_WRAPPERS = ("wrapper", "wait", "decorate_context")


@dataclass(frozen=True)
class Frame:
    file: str
    line: str
    function: str

    @property
    def location(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


def threads(dump: str) -> list[list[Frame]]:
    """The main thread, then the test's others; each innermost first, without pytest's frames."""
    stacks = [[Frame(*frame) for frame in _FRAME.findall(part)] for part in _THREAD.split(dump)[1:]]
    return [
        list(takewhile(lambda frame: not _HARNESS.search(frame.file), stack))
        for position, stack in enumerate(reversed(stacks))
        if position == 0 or not (stack and _HARNESS.search(stack[-1].file))
    ]


def location(dump: str, test_file: Path) -> str | None:
    """The innermost line of the test's file, else the main thread's innermost line."""
    stacks = threads(dump)
    own = [frame for stack in stacks for frame in stack if Path(frame.file) == test_file]
    return next((frame.location for frame in own + (stacks[0] if stacks else [])), None)


def collective_on_stack(dump: str) -> str | None:
    """The function of `torch.distributed` that the main thread is blocked in."""
    main = next(iter(threads(dump)), [])
    inside = takewhile(lambda frame: "/torch/distributed/" in frame.file, main)
    return next((frame.function for frame in inside if frame.function not in _TORCH_WRAPPERS), None)


def is_waiting(outcome: RankOutcome) -> bool:
    """Whether a rank is stuck in a collective."""
    recorded = outcome.snapshot and outcome.snapshot.collectives
    return outcome.stuck and (
        any(collective.pending for collective in recorded or ())
        or collective_on_stack(outcome.stacks) is not None
    )
