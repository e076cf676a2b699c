"""How Ray's prefixes, errors and files name the actor that a line belongs to."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

KEYWORDS = ("ray::",)

_NAME = r"([A-Za-z_]\w{0,80})"
_PID = r"(\d{1,9})"
# vLLM's prefixes look the same, but they name no class, and its labels tell its processes apart.
_OF_VLLM = r"EngineCore|A(?:PI|pi)Server|VllmWorker|Worker_[A-Z]{2,3}\d"
_PREFIX = re.compile(rf"\((?!{_OF_VLLM}){_NAME} pid={_PID}")
_REMOTE_CALL = re.compile(rf"ray::{_NAME}(?:\.\w{{1,80}})?\(\) \(pid={_PID}")
_FILE_OF_A_WORKER = re.compile(rf"worker-[0-9a-f]+-[0-9a-f]+-{_PID}\.(?:err|out)(?:\.\d+)?$")
_NAME_IN_A_FILE = re.compile(rf":actor_name:{_NAME}")
_PID_AND_RANK = re.compile(rf" pid={_PID}[^()\n]{{0,80}}\) \[rank ?(\d{{1,6}})\] ?:")


class Actor(NamedTuple):
    """One of Ray's workers, by the class of its actor or the function of its task."""

    name: str
    pid: str


def in_prefixes(prefixes: str) -> Actor | None:
    """The actor that has printed a line, unless a further prefix gives another process's id."""
    found = _PREFIX.search(prefixes)
    if found is None or "pid=" in prefixes[found.end() :]:
        return None
    return Actor(found[1], found[2])


def called_in(text: str) -> Actor | None:
    """The actor whose traceback follows, where Ray raises its exception again in the caller."""
    found = _REMOTE_CALL.search(text)
    if found is None:
        return None
    return Actor(found[1], found[2])


def of_file(path: str, head: str) -> Actor | None:
    """The actor whose output this file of Ray's session holds."""
    worker = _FILE_OF_A_WORKER.search(path)
    if worker is None:
        return None
    named = _NAME_IN_A_FILE.search(head)
    if named is None:
        return None
    return Actor(named[1], worker[1])


def pids_and_ranks_in(text: str) -> Iterator[tuple[str, int]]:
    """The ids in Ray's prefixes that stand before one of torch's, each with that rank."""
    for pid, rank in set(_PID_AND_RANK.findall(text)):
        yield pid, int(rank)
