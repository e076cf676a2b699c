"""Reading a failure from the errors or the death of one process."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace

from pytest_cudarepro._diagnosis.signatures import cause_among, classify, reports_a_wait
from pytest_cudarepro._facts.failure import Failure, RelatedError
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Chain, Raised
from pytest_cudarepro._facts.rank_state import Death, RankState

WATCHDOG_ALARM = "Watchdog caught collective operation timeout"

_PLAIN = (Kind.WRONG_RESULT, Kind.EXCEPTION, Kind.CRASH)
"""The kinds of an exception that no message pattern knows."""
_OF_CHECKS = ("ValueError", "TypeError", "AssertionError")
_MOST_LISTED = 20


def of_rank(state: RankState, file_name: str | None = None) -> Failure | None:
    """How this rank has failed by itself. `file_name` stands in for a line that is not known."""
    death = None
    if state.death:
        death = _from_death(state, state.death)
        death = replace(death, location=death.location or file_name)
    if state.errors:
        failure = _with_what_it_called(from_errors(state.errors, state.rank, state.output), state)
        # An abort with the same cause is the watchdog's, or that of a destructor.
        if death and not (death.kind is failure.kind or death.is_collateral):
            failure = replace(failure.listing("then", death), others=(*failure.others, death))
        return replace(
            failure,
            location=failure.location or file_name,
            at=state.failed_at,
            found_dead=state.found_dead,
            report=state.report,
        )
    if state.refusal is not None and death is None:
        reason, *details = state.refusal.split("\n")
        notes = tuple(details)
        return Failure(Kind.EXCEPTION, state.rank, message=reason, notes=notes, origin=reason)
    return death


def from_errors(chains: Sequence[Chain], rank: int | None, output: str = "") -> Failure:
    """The failure in the errors of one process, which are given oldest first."""
    failures = [_from_chain(chain, rank, output) for chain in chains]
    main = failures[_position_of_the_cause([failure.kind for failure in failures])]
    rest = [failure for failure in failures if failure is not main]
    others = rest
    if main.kind.loses_context:
        others = [failure for failure in rest if not failure.kind.meets_a_lost_context]
    listed = [replace(failure, rank=None) for failure in rest[:_MOST_LISTED]]
    return replace(main.listing("also", *listed), others=(*main.others, *others))


def describe_status(status: int) -> str:
    """`SIGSEGV`, or `exit code 3`."""
    if status >= 0:
        return f"exit code {status}"
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"


def _position_of_the_cause(kinds: list[Kind]) -> int:
    if all(kind in _PLAIN for kind in kinds):
        return len(kinds) - 1
    return cause_among(kinds)


def _from_chain(chain: Chain, rank: int | None, output: str) -> Failure:
    readings = [_read_exception(raised) for raised in chain]
    kinds = [kind for kind, _ in readings]
    first = _first_that_counts(chain, kinds)
    position = first + _position_of_the_cause(kinds[first:])
    cause = chain[position]
    kind, message = readings[position]
    if kind is Kind.NCCL_ERROR:
        kind, message = _cuda_error_under_nccl(output) or (kind, message)

    rest = list(chain[position + 1 :])
    if kind.loses_context:  # which shows only after the errors that it has caused
        rest[:0] = chain[first:position]
    missing = []
    if kind in _PLAIN:
        missing = [str(raised) for raised in chain[: position + 1] if raised.lacks_a_name]
    if missing and message not in missing:
        missing.append(message)
    lines = [raised.where for raised in (cause, *reversed(chain))]
    return Failure(
        kind,
        rank,
        location=next(filter(None, lines), None),
        message=message,
        text="\n".join([*map(str, chain[first:]), message]),
        variety="SystemExit" if cause.is_exit else None,
        related=tuple(RelatedError("then", None, "", str(raised)) for raised in rest),
        others=tuple(_from_chain((raised,), rank, "") for raised in rest if raised.lacks_a_name),
        origin=(cause.type, cause.origin),
        missing_name="\n".join(dict.fromkeys(missing)),
        is_of_a_status=cause.is_of_a_status,
        follows_a_peer=any(handled.is_collateral for handled in kinds[:first]),
        waited_for_a_store=_is_a_wait_for_a_store(kind, message),
    )


def _first_that_counts(chain: Chain, kinds: list[Kind]) -> int:
    """An error that was handled has not ended the test, unless it has left its mark on the next."""
    for position in range(len(chain) - 1, 0, -1):
        is_context_lost = any(kind.loses_context for kind in kinds[:position])
        if chain[position - 1].was_handled and kinds[position] in _PLAIN and not is_context_lost:
            return position
    return 0


def _read_exception(raised: Raised) -> tuple[Kind, str]:
    if raised.is_exit:
        return Kind.CRASH, str(raised)
    # A failed assertion may well quote an error. torch's own one here is not about a result.
    if raised.is_assertion and not raised.message.startswith("Torch not compiled with"):
        return Kind.WRONG_RESULT, str(raised)
    return classify(str(raised)) or (Kind.EXCEPTION, str(raised))


def _cuda_error_under_nccl(output: str) -> tuple[Kind, str] | None:
    """NCCL logs the CUDA error that it met, and raises only "unhandled cuda error"."""
    warnings = [line for line in output.splitlines() if "NCCL WARN" in line]
    underneath = classify("\n".join(warnings))
    if underneath and underneath[0].is_cuda:
        return underneath
    return None


def _is_a_wait_for_a_store(kind: Kind, message: str) -> bool:
    return kind is Kind.RENDEZVOUS_ERROR and reports_a_wait(message)


def _with_what_it_called(failure: Failure, state: RankState) -> Failure:
    """The failure with the op or the collective that has raised its error, where that is known."""
    errors = [raised for chain in state.errors for raised in chain]
    at_its_line = [raised for raised in errors if raised.where == failure.location]
    there = [raised for raised in at_its_line if not raised.was_handled] or at_its_line
    positions = {raised.op for raised in there}
    ops = [op for position, op in state.failed_ops.items() if position in positions]
    indices = {raised.call for raised in there}
    calls = [call for call in (*state.refused_calls, *state.calls) if call.index in indices]

    # A collective's error comes from the wait that follows it, and so has no tag.
    has_waited = failure.kind is Kind.NCCL_ERROR or any(raised.in_distributed for raised in there)
    # The call may have been refused before it was recorded, on a line that had worked before.
    was_refused = any(raised.type in _OF_CHECKS for raised in there)
    if failure.is_collateral or (has_waited and not was_refused):
        calls += [call for call in state.calls[-1:] if call.where == failure.location]

    if calls:
        failure = replace(failure, call=calls[0], called=calls[0].name)
    if ops:
        failure = replace(failure, op=ops[0], called=ops[0].name)
    return failure


def _from_death(state: RankState, death: Death) -> Failure:
    signal_name, exit_code = None, death.status
    if death.status is not None and death.status < 0:
        signal_name, exit_code = describe_status(death.status), None
    kind, message = Kind.CRASH, ""
    if death.status is None:
        message = "it ended without an error or a normal exit, as after SIGKILL or os._exit"
    # Libraries print an error and then abort or exit. Before other signals, output is just output.
    elif signal_name == "SIGABRT" or exit_code:
        last_words = ["", *re.findall(r"what\(\): +(.*)", state.output)][-1]
        kind, message = classify(state.output) or (kind, last_words)
    elif death.ran_out_of_memory:
        kind, message = Kind.HOST_OUT_OF_MEMORY, "Linux killed a process for lack of memory"

    line = state.stacks.where
    failure = Failure(
        kind,
        state.rank,
        location=line,
        message=message,
        text=state.output,
        at=death.at,
        signal=signal_name,
        exit_code=exit_code,
        origin=(death.status, line) if line else None,
        waited_for_a_store=_is_a_wait_for_a_store(kind, message),
    )
    if op := state.open_op(line):
        return replace(failure, op=op, called=op.name, location=line or op.where)
    is_in_a_call = state.stacks.may_wait and line is not None and bool(state.calls)
    if is_in_a_call and state.calls[-1].where == line:
        return replace(failure, call=state.calls[-1], called=state.calls[-1].name)
    return failure
