"""Reading a failure from the errors or the death of one process."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._diagnosis.signatures import cause_among, classify
from pytest_cudarepro._facts.failure import Failure, RelatedError
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.raised import Chain, Raised
from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.messages import Refused
from pytest_cudarepro._isolation.protocol.outcome import RankOutcome

_PLAIN = (Kind.WRONG_RESULT, Kind.EXCEPTION, Kind.CRASH)


def from_errors(chains: Sequence[Chain], rank: int | None, output: str = "") -> Failure:
    """The failure in the errors of one process, which are given oldest first."""
    failures = [_from_chain(chain, rank, output) for chain in chains]
    kinds = [failure.kind for failure in failures]
    main = failures[-1 if all(kind in _PLAIN for kind in kinds) else cause_among(kinds)]
    rest = [failure for failure in failures if failure is not main]
    others = [
        each for each in rest if not (main.kind.loses_context and each.kind.meets_a_lost_context)
    ]
    listed = (replace(each, rank=None) for each in rest[:20])
    return replace(main.listing("also", *listed), others=(*main.others, *others))


def of_rank(outcome: RankOutcome, test_file: Path) -> Failure | None:
    report = outcome.report
    death = None if outcome.status is None else _from_death(outcome, outcome.status, test_file)
    if report and report.failed and report.raised:
        failure = from_errors(report.raised, outcome.rank, outcome.output)
        # An abort with the same cause is the watchdog's, or that of a destructor.
        if death and not (death.kind is failure.kind or death.is_collateral):
            failure = replace(failure.listing("then", death), others=(*failure.others, death))
        return replace(
            failure, at=report.at, report=report, location=failure.location or test_file.name
        )
    if isinstance(outcome.reply, Refused) and not death:
        reason, *details = outcome.reply.reason.split("\n")
        return Failure(
            Kind.EXCEPTION, outcome.rank, message=reason, notes=tuple(details), origin=reason
        )
    return death


def _from_chain(chain: Chain, rank: int | None, output: str) -> Failure:
    readings = [_read_exception(raised) for raised in chain]
    kinds = [kind for kind, _ in readings]
    # An error that was handled has not ended the test, unless it has left its mark on the next.
    first = len(chain) - 1
    while first and (
        not chain[first - 1].was_handled
        or kinds[first] not in _PLAIN
        or any(kind.loses_context for kind in kinds[:first])
    ):
        first -= 1
    if all(kind in _PLAIN for kind in kinds[first:]):
        position = len(chain) - 1
    else:
        position = first + cause_among(kinds[first:])
    kind, message = readings[position]
    # NCCL logs the CUDA error that it met, and raises only "unhandled cuda error".
    if kind is Kind.NCCL_ERROR:
        warnings = "\n".join(line for line in output.splitlines() if "NCCL WARN" in line)
        if (underneath := classify(warnings)) and underneath[0].is_cuda:
            kind, message = underneath
    # A lost context shows only after the errors that it has caused.
    earlier = chain[first:position] if kind.loses_context else ()
    rest = [*earlier, *chain[position + 1 :]]
    behind = chain[: position + 1] if kind in _PLAIN else ()
    missing = [str(each) for each in behind if each.lacks_a_name]
    return Failure(
        kind,
        rank,
        next(filter(None, (each.where for each in [chain[position], *chain[::-1]])), None),
        message,
        "\n".join([*map(str, chain[first:]), message]),
        variety="SystemExit" if chain[position].is_exit else None,
        related=tuple(RelatedError("then", None, "", str(each)) for each in rest),
        others=tuple(_from_chain((each,), rank, "") for each in rest if each.lacks_a_name),
        origin=(chain[position].type, chain[position].origin),
        missing_name="\n".join(dict.fromkeys([*missing, message])) if missing else "",
        follows_a_peer=any(kind.is_collateral for kind in kinds[:first]),
    )


def _read_exception(raised: Raised) -> tuple[Kind, str]:
    if raised.is_exit:
        return Kind.CRASH, str(raised)
    # A failed assertion may well quote an error. torch's own one here is not about a result.
    if raised.is_assertion and not raised.message.startswith("Torch not compiled with"):
        return Kind.WRONG_RESULT, str(raised)
    return classify(str(raised)) or (Kind.EXCEPTION, str(raised))


def _from_death(outcome: RankOutcome, status: int, test_file: Path) -> Failure:
    signal_name, exit_code = (_signal_name(-status), None) if status < 0 else (None, status)
    kind, message = Kind.CRASH, ""
    # Libraries print an error and then abort or exit. Before other signals, output is just output.
    if signal_name == "SIGABRT" or exit_code:
        last_words = re.findall(r"what\(\): +(.*)", outcome.output)
        kind, message = classify(outcome.output) or (kind, last_words[-1] if last_words else "")
    elif outcome.ran_out_of_memory:
        kind, message = Kind.HOST_OUT_OF_MEMORY, "Linux killed a process for lack of memory"
    line = stacks.location(outcome.stacks, test_file)
    return Failure(
        kind,
        outcome.rank,
        line or test_file.name,
        message,
        outcome.output,
        outcome.died_at,
        signal_name,
        exit_code,
        origin=line and (status, line),
    )


def describe_status(status: int) -> str:
    return _signal_name(-status) if status < 0 else f"exit code {status}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
