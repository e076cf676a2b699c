"""The cause in a capture as JSON, and as text made from that."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from pytest_cudarepro._capture import text
from pytest_cudarepro._capture.analysis import CaptureAnalysis, Finding, quiet_seconds
from pytest_cudarepro._capture.folder import Recording
from pytest_cudarepro._diagnosis.reading import describe_status
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Device, Op
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._logs import report
from pytest_cudarepro._logs.cause import Triage
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._util.privacy import HIDDEN, shown
from pytest_cudarepro._util.text import counted, name_ranks, one_line, ranks_by_value

_MOST_SUSPECTS, _MOST_STATES = 20, 8
_READ_BY_THE_HOST = ("aten._local_scalar_dense", "aten.nonzero", "aten.equal")
_UNSEEN = "No recorder sees CUDA graphs, direct Triton launches, or NCCL called through ctypes."


def as_triage(analysis: CaptureAnalysis, errors: LogErrors) -> Triage | None:
    """In the terms of a log, so that advice and look-alikes are found in the same way."""
    if (finding := analysis.finding) is None:
        return None
    fault = finding.fault
    alike = [
        each
        for each in errors.events
        if each.kind is fault.kind
        and (each.text[:80] in fault.text or each.signal == fault.signal != "")
    ]
    printed = next((each for each in alike if each.rank == fault.rank), alike[0] if alike else None)
    file, line = (printed.file, printed.line) if printed else (analysis.capture.hosts[0].folder, 0)
    cause = Event(
        kind=fault.kind,
        label=None,
        file=str(file),
        line=line,
        text=one_line(fault.text, 600),
        signal=fault.signal,
    )
    made = fault.op or fault.call
    echoes = tuple(each for each in errors.events if each is not printed)
    place = Place(fault.where, made.name if made else None)
    return Triage(fault.kind, cause, fault.rank, finding.note, echoes, place)


def to_json(analysis: CaptureAnalysis, errors: LogErrors) -> dict[str, Any]:
    document = report.to_json(as_triage(analysis, errors), errors)
    world, finding = analysis.world, analysis.finding
    blamed = (
        world.ranks.get(finding.fault.rank) if finding and finding.fault.rank is not None else None
    )
    if speaker := blamed or next(iter(world.ranks.values()), None):
        document["versions"] = document["versions"] | speaker.process.versions
        document["variables"] |= {
            name: value and shown(name, value) for name, value in speaker.process.variables.items()
        }
    op = finding and finding.fault.op
    is_late = bool(finding and surfaces_late(finding, blamed))
    stack = blamed and finding and finding.fault.kind is Kind.HANG and blamed.stack
    states = {rank: text.state(analysis, rank) for rank in world.ranks}
    return document | {
        "line": document["line"] or None,
        "next": finding and (_next_step(analysis, finding, is_late) or document["next"]),
        "capture": {
            "state": _state_of_job(analysis),
            "world_size": world.size,
            "all_ranks": bool(finding and finding.on_all_ranks),
            "op": op and call_text.op(op),
            "odd_values": list(call_text.oddities(op)) if op else [],
            "suspects": list(_suspects(blamed)) if blamed and is_late else [],
            "difference": text.difference(analysis.difference) if analysis.difference else [],
            "stack": list(stack.frames) if stack and stack.where == document["where"] else [],
            "states": [{"ranks": of, "state": text} for text, of in ranks_by_value(states).items()],
            "missing_ranks": world.missing,
            "problems": list(_problems(analysis)),
        },
    }


def surfaces_late(finding: Finding, blamed: Recording | None) -> bool:
    is_blocking = blamed and blamed.process.variables.get("CUDA_LAUNCH_BLOCKING") == "1"
    kind = finding.fault.kind
    is_of_a_kernel = kind.loses_context or kind in (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR)
    return is_of_a_kernel and kind is not Kind.HARDWARE_FAULT and not is_blocking


def command_again(analysis: CaptureAnalysis, *, blocking: bool) -> str:
    command = shlex.join(analysis.capture.hosts[0].job.command) or "COMMAND"
    hint = f" (with your own value for each {HIDDEN})" * (HIDDEN in command)
    return f"{'CUDA_LAUNCH_BLOCKING=1 ' * blocking}cudarepro capture --ops -- {command}{hint}"


def headline(document: dict[str, Any]) -> str:
    details = document["capture"]
    if document["kind"] is None:
        return f"no failure found; {details['state']}"
    rank = "rank unknown" if document["rank"] is None else f"rank {document['rank']}"
    return (
        f"{'all ranks' if details['all_ranks'] else rank}: {document['kind']}"
        + (f" ({document['signal']})" if document["signal"] else "")
        + (f" in {document['where']}" if document["where"] else "")
        + (f", which called {document['call']}" if document["call"] else "")
    )


def explanation(document: dict[str, Any]) -> Iterator[str]:
    details = document["capture"]
    if document["kind"]:
        yield f"  {one_line(document['text'], 400)}"
    if document["rank_note"]:
        yield f"  ({document['rank_note']})"
    yield from (f"  {line}" for line in filter(None, [details["op"], *details["odd_values"]]))
    sections = {
        "ops since the GPU was last known to be well, the latest last:": details["suspects"],
        "first difference:": details["difference"],
        f"stack of rank {document['rank']} (innermost last):": details["stack"][::-1],
    }
    for title, lines in sections.items():
        yield from [title, *(f"  {one_line(line, 400)}" for line in lines)] if lines else ()
    if document["kind"]:
        for each in details["states"][:_MOST_STATES]:
            yield one_line(f"{one_line(name_ranks(each['ranks']), 80)}: {each['state']}")
        if (more := len(details["states"]) - _MOST_STATES) > 0:
            yield f"and ranks in {counted(more, 'other state')}"
    yield from (f"note: {one_line(problem, 400)}" for problem in details["problems"])
    if document["kind"]:
        seen = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
        yield one_line(f"seen: {seen}{'; ' * bool(seen)}{details['state']}", 400)
        yield f"next: {one_line(document['next'], 2000)}"
    yield from report.look_alike_lines(document)


def _state_of_job(analysis: CaptureAnalysis) -> str:
    hosts = analysis.capture.hosts
    if any(host.state.cut and host.state.cut.signal is None for host in hosts):
        return "the job was ended after a stall"
    if any(host.is_live for host in hosts):
        return "the job is still running"
    statuses = [host.state.status for host in hosts if host.state.status is not None]
    if len(statuses) < len(hosts):
        return "the capture was cut short, so how the job ended is not known"
    return f"the job ended with {describe_status(max(statuses, key=abs))}"


def _problems(analysis: CaptureAnalysis) -> Iterator[str]:
    world = analysis.world
    yield from analysis.capture.problems[:10]
    if any((host.folder / names.HAS_WARNED).exists() for host in analysis.capture.hosts):
        yield "some recording was turned off, as the warning in the job's output says"
    elif not (world.ranks or analysis.capture.recordings):
        yield "no process was recorded: none imported torch, or PYTHONPATH did not reach it"
    elif not world.ranks:
        yield "no rank was recorded: none got as far as its group, or PYTHONPATH did not reach it"
    if world.missing:
        yield (
            f"nothing was recorded of {one_line(name_ranks(world.missing), 80)}. Give the folders"
            f" of"
            " all hosts together; python -I, -E and -S turn the recorder off"
        )
    flaws = {rank: each.flaw for rank, each in world.ranks.items() if each.flaw}
    for flaw, ranks in ranks_by_value(flaws).items():
        yield f"the recording of {one_line(name_ranks(ranks), 80)} {flaw}"
    rank = analysis.finding.fault.rank if analysis.finding else None
    if rank is not None and rank in world.ranks and world.ranks[rank].lacks_ops:
        yield f"the ops of rank {rank} are cut short or damaged"
    if world.earlier_runs:
        yield f"the job started its ranks more than once, and this is run {world.earlier_runs + 1}"
    handled = {
        rank: each.calls[-1].handling
        for rank, each in world.ranks.items()
        if analysis.finding and each.calls and each.calls[-1].handling and not each.ending
    }
    for error, ranks in list(ranks_by_value(handled).items())[:3]:
        yield f"{one_line(name_ranks(ranks), 80)} made its last call while handling {error}"


def _next_step(analysis: CaptureAnalysis, finding: Finding, is_late: bool) -> str | None:
    fault, hosts = finding.fault, analysis.capture.hosts
    has_ops, difference = any(host.job.ops for host in hosts), finding.difference
    make_a_test = "cudarepro new --capture makes a test of it."
    if is_late:
        return (
            "CUDA reports an error later than the launch that has caused it. Run again with"
            f" launches blocked: {command_again(analysis, blocking=True)} . {_UNSEEN}"
        )
    if fault.kind is Kind.HANG and not any(h.state.cut for h in hosts) and hosts[0].is_live:
        seconds = quiet_seconds(analysis.capture)
        return (
            f"A step that takes more than {seconds:.0f} s looks the same. If the job's steps are"
            f" faster, it hangs. {make_a_test if difference else ''}"
        ).strip()
    if difference and (fault.rank is None or fault.call):
        return f"Look for a branch or a size that depends on a rank's own data. {make_a_test}"
    if difference:
        verb = "ended early" if analysis.ranks[fault.rank or 0].has_finished else "does not go on"
        return f"Find out why rank {fault.rank} {verb}. The others only wait for it."
    if fault.kind is Kind.HANG:
        return f"The recorded calls do not explain it. See where each rank is. {_UNSEEN}"
    if fault.op or (fault.call and fault.is_own):
        return make_a_test
    if fault.kind is Kind.CRASH and not fault.signal:
        return "It has exited by itself, or was killed. Read its last lines of output, and dmesg."
    if fault.kind in (Kind.EXCEPTION, Kind.CRASH) and fault.where and fault.signal != "SIGBUS":
        if has_ops:
            return "No op has failed, so the error lies in Python, in autograd or in compiled code."
        return f"To get the op and its values, run: {command_again(analysis, blocking=False)}"
    return None


def _suspects(blamed: Recording) -> Iterator[str]:
    """Its GPU ops since the host last got a result back, which would have shown the error."""
    on_gpu = [(entry.mark, op) for entry, op in blamed.ops if _is_on_gpu(op)]
    since = takewhile(lambda each: each[0] != ring.DONE or not _waits(each[1]), reversed(on_gpu))
    lines = list(dict.fromkeys(f"{call_text.op(op)} at {op.where}" for _, op in since))
    if (more := len(lines) - _MOST_SUSPECTS) > 0:
        yield f"{counted(more, 'earlier op')}, and then"
    yield from reversed(lines[:_MOST_SUSPECTS])


def _is_on_gpu(op: Op) -> bool:
    devices = [tensor.device for _, tensor in call_text.tensors_of(op)]
    return "cuda" in devices or Device("cuda") in op.arguments.values()


def _waits(op: Op) -> bool:
    is_a_copy = op.name == "aten._to_copy" and op.arguments.get("device") == Device("cpu")
    return op.name in _READ_BY_THE_HOST or (is_a_copy and not op.arguments.get("non_blocking"))
