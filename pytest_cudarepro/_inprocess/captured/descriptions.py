"""Errors and stacks as the fields of a note. Only a process that needs these imports this file."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from types import FrameType

from pytest_cudarepro._facts.stacks import Frame, Stacks, Thread, frames_from
from pytest_cudarepro._inprocess import raised
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util import exceptions, places, privacy
from pytest_cudarepro._util.text import cut
from pytest_cudarepro._util.unpatched import os, subprocess, threading, time, traceback

_MOST_LINKS = 4
_LONGEST_MESSAGE = 2000
_MOST_FRAMES = 40


def of_error(error: BaseException | None) -> Record:
    """The error after those that led to it, and its innermost frames."""
    chains = raised.describe([error])
    if error is None or not chains:
        return {}
    secrets = privacy.credentials_in(os.environ)  # the job may not print what it has handled
    links = []
    for link in chains[0][-_MOST_LINKS:]:
        if not link.is_exit:
            message = _without_commands(link.message, error)
            message = cut(secrets.hide_known(message), _LONGEST_MESSAGE)
            links.append(asdict(replace(link, message=message)))
    frames: list[Frame] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        frames.insert(0, Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name))
    return {"errors": links, "frames": _as_lines(Stacks.of_threads([tuple(frames)]))}


def _without_commands(message: str, error: BaseException) -> str:
    """The errors of `subprocess` quote their command, whose options may be secrets."""
    for chain in exceptions.chains([error]):
        for link, _ in chain:
            if isinstance(link, subprocess.CalledProcessError | subprocess.TimeoutExpired):
                words = link.cmd if isinstance(link.cmd, list | tuple) else [link.cmd]
                shown = privacy.shown_command([str(word) for word in words])
                message = message.replace(str(link.cmd), str(shown))
    return message


def line_of(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    return places.location((frame.f_code.co_filename, line) for frame, line in frames)


def stack_note(thread_id: int) -> Record:
    stacks = Stacks.of_threads([_frames_of(thread_id)])
    if stacks.awaits_a_task:  # unless it runs one in another thread
        others = [frames_from(frame) for frame in sys._current_frames().values()]
        stacks = Stacks.of_threads([*stacks.threads, *others])
    return {
        "is": "stack",
        "at": time.time(),
        "where": stacks.where,
        "frames": _as_lines(stacks),
        "is_idle": stacks.is_idle,
        "may_wait": stacks.may_wait,
        "collective": stacks.collective,
        "waits_for_a_process": stacks.waits_for_a_process,
    }


def _frames_of(thread_id: int) -> Thread:
    """The stack of that thread, or of the main thread once that one has ended.

    A live frame keeps the job's tensors and groups alive, so none is held while files are read.
    """
    main_id = threading.main_thread().ident or 0
    innermost = sys._current_frames()
    return frames_from(innermost.get(thread_id) or innermost.get(main_id))


def _as_lines(stacks: Stacks) -> list[str]:
    frames = stacks.threads[0][:_MOST_FRAMES]
    return [f"{frame.file}:{frame.line} in {frame.function}" for frame in frames]
