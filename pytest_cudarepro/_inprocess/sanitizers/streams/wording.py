"""A race in words: both uses, the free if there is one, and the remedy."""

from __future__ import annotations

from pytest_cudarepro._inprocess.sanitizers import sites, spans
from pytest_cudarepro._inprocess.sanitizers.extents import ALL
from pytest_cudarepro._inprocess.sanitizers.streams.memory import Race, Use

_PROBLEMS = {
    "stream": "two streams use the same bytes, and nothing orders them",
    "collective": "a tensor is used while a collective may still be using it",
    "pinned": "pinned memory is used while a copy may still be using it",
    "reuse": "a freed tensor's block goes to a new tensor while another stream may still use it",
    "new-block": "a stream writes new memory whose last tensor may still be in use",
    "graph": "a CUDA graph is replayed after a tensor that it uses has been freed",
}


def problem(race: Race) -> str:
    return _PROBLEMS[race.sort]


def details(race: Race) -> list[str]:
    lines = [_use_in_words(race.earlier)]
    if race.freed_at is not None:
        lines.append(f"the tensor is freed at {sites.in_words(race.freed_at)}")
    lines.append(_use_in_words(race.later))
    if not race.is_certain:
        lines.append("it is a race only if they touch the same elements, which is not known")
    return [*lines, f"remedy: {_remedy(race)}"]


def _use_in_words(use: Use) -> str:
    verb = "writes" if use.writes else "reads"
    amount = f"{spans.size_of(use.span):,} bytes"
    if use.extent != ALL:
        amount = f"a part of {amount}"
    work = use.work
    return f"{work.actor.name} {verb} {amount} in {work.op} at {sites.in_words(work.site)}"


def _remedy(race: Race) -> str:
    first, second = race.earlier.work.actor, race.later.work.actor
    is_the_host_second = second.device is None
    if race.sort == "graph":
        return "keep the tensor for as long as the graph, and copy new values into it"
    if race.sort == "reuse":
        return f"call record_stream with {first.name} before the free, or wait for that stream"
    if race.sort == "collective" and (is_the_host_second or first.device is None):
        return "wait for the collective first, with its Work's wait() or with wait_tensor"
    if race.sort == "collective":
        return f"have {second.name} wait for it, by its Work's wait() in there or by wait_stream"
    if race.later.work.is_a_collective and first.device is not None:
        return f"have the stream that is current at the collective wait for {first.name} first"
    if is_the_host_second:
        return "record an event after the copy, and synchronize it before the host goes on"
    return f"have {second.name} wait for {first.name} between the two, with wait_stream or an event"
