"""From the outcomes of all ranks to one failure: a kind, a rank and a headline."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_cudarepro._diagnosis import hangs
from pytest_cudarepro._diagnosis.signatures import cause_among, classify
from pytest_cudarepro._isolation import stacks
from pytest_cudarepro._isolation.messages import Refused, Report
from pytest_cudarepro._isolation.outcome import RankOutcome, Step
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._raised import Raised
from pytest_cudarepro._text import name_ranks, one_line

_FATAL_SIGNALS = {"Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}
_SET_PER_RANK = ("NCCL_HOSTID",)


@dataclass(frozen=True)
class Failure:
    kind: Kind
    rank: int | None
    detail: str = ""
    location: str | None = None
    message: str = ""
    text: str = ""
    """All that a repro's `match` is searched in, besides the headline."""
    at: float = 0.0
    echoes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    report: Report | None = None
    """The report with its traceback, where there was an exception."""

    @property
    def headline(self) -> str:
        return (
            ("" if self.rank is None else f"rank {self.rank}: ")
            + str(self.kind)
            + (f" ({self.detail})" if self.detail else "")
            + (f" in {self.location}" if self.location else "")
        )

    @property
    def summary(self) -> str:
        return self.headline + (f": {one_line(self.message)}" if self.message else "")

    def explain(self) -> str:
        lines = [self.headline]
        if self.message:
            lines.append(f"  {one_line(self.message, 400)}")
        lines += [f"  then {echo}" for echo in self.echoes]
        return "\n".join([*lines, *self.notes])

    def noting(self, *notes: str) -> Failure:
        return replace(self, notes=(*self.notes, *notes))

    def outweighing(self, other: Failure) -> Failure:
        return replace(
            self,
            text=f"{self.text}\n{other.text}",
            echoes=(*self.echoes, other.summary, *other.echoes),
            notes=(*self.notes, *other.notes),
        )


def from_exceptions(chain: Sequence[Raised], rank: int | None, output: str = "") -> Failure:
    """The failure in one process's chain of exceptions, which is given oldest first."""
    readings = [_read_exception(raised) for raised in chain]
    kinds = [kind for kind, _ in readings]
    plain = (Kind.WRONG_RESULT, Kind.EXCEPTION, Kind.CRASH)
    position = len(chain) - 1 if all(kind in plain for kind in kinds) else cause_among(kinds)
    kind, message = readings[position]
    # NCCL logs the CUDA error that it met, and raises only "unhandled cuda error".
    if kind is Kind.NCCL_ERROR:
        warnings = "\n".join(line for line in output.splitlines() if "NCCL WARN" in line)
        if (underneath := classify(warnings)) and underneath[0].is_cuda:
            kind, message = underneath
    return Failure(
        kind,
        rank,
        "SystemExit" if chain[position].is_exit else "",
        chain[position].location,
        message,
        "\n".join([*map(str, chain), message]),
        echoes=tuple(one_line(str(later)) for later in chain[position + 1 :]),
    )


def of_rank(outcome: RankOutcome, test_file: Path) -> Failure | None:
    report = outcome.report
    if report and report.failed and report.raised:
        failure = from_exceptions(report.raised, outcome.rank, outcome.output)
        return replace(failure, at=report.data["stop"], report=report)
    if outcome.status is not None:
        return _from_death(outcome, outcome.status, test_file)
    if isinstance(outcome.reply, Refused):
        reason, *details = outcome.reply.reason.split("\n")
        return Failure(Kind.EXCEPTION, outcome.rank, message=reason, notes=tuple(details))
    return None


def is_echo(outcome: RankOutcome) -> bool:
    failure = of_rank(outcome, Path())
    return failure is not None and failure.kind.is_collateral


def root_cause(failures: Sequence[Failure]) -> Failure:
    """The earliest failure that is not merely the echo of another rank's."""
    order = {Kind.NCCL_ERROR: 1, Kind.COLLECTIVE_TIMEOUT: 2, Kind.PEER_LOST: 3}
    return min(failures, key=lambda failure: (order.get(failure.kind, 0), failure.at))


def diagnose(step: Step, test_file: Path) -> Failure | None:
    failures = [failure for each in step.ranks if (failure := of_rank(each, test_file))]
    if failures:
        cause = root_cause(failures)
        others = [failure for failure in failures if failure is not cause]
        cause = replace(cause, echoes=(*cause.echoes, *(other.summary for other in others)))
        if cause.kind.is_collateral:
            cause = _blame_the_absent(cause, step, {failure.rank for failure in failures})
    elif step.timed_out_after is not None:
        cause = _from_hang(step, step.timed_out_after, test_file)
    else:
        return None
    waits = hangs.explain_waits(step.ranks, test_file)
    if cause.kind is Kind.HANG:
        cause = replace(cause, text="\n".join([*waits, *(each.stacks for each in step.ranks)]))
    return cause.noting(*waits, *differing_variables(step.ranks), *hangs.show_stacks(step.ranks))


def differing_variables(outcomes: Sequence[RankOutcome]) -> list[str]:
    lines = []
    for name in sorted({name for outcome in outcomes for name in outcome.variables}):
        ranks_by_value: dict[str | None, list[int]] = {}
        for outcome in outcomes:
            ranks_by_value.setdefault(outcome.variables.get(name), []).append(outcome.rank)
        ours = name in _SET_PER_RANK and all("cudarepro" in (v or "") for v in ranks_by_value)
        if len(ranks_by_value) > 1 and not ours:
            values = (
                f"{'unset' if value is None else repr(value)} on {name_ranks(ranks)}"
                for value, ranks in ranks_by_value.items()
            )
            lines.append(f"  {name}: {'; '.join(values)}")
    silent = [outcome.rank for outcome in outcomes if outcome.snapshot is None]
    caveat = f" ({name_ranks(silent)} as started)" if silent else ""
    return [f"variables that differ between ranks{caveat}:", *lines] if lines else []


def _read_exception(raised: Raised) -> tuple[Kind, str]:
    if raised.is_exit:
        return Kind.CRASH, str(raised)
    # A failed assertion may well quote an error. torch's own one here is not about a result.
    if raised.is_assertion and not raised.message.startswith("Torch not compiled with"):
        return Kind.WRONG_RESULT, str(raised)
    return classify(str(raised)) or (Kind.EXCEPTION, str(raised))


def _from_death(outcome: RankOutcome, status: int, test_file: Path) -> Failure:
    how = f"exit code {status}" if status >= 0 else _signal_name(-status)
    # Under compute-sanitizer the status is the tool's; only the dump names the signal.
    if status >= 0 and (fatal := re.search("Fatal Python error: (.*)", outcome.stacks)):
        how = _FATAL_SIGNALS.get(fatal[1], how)
    kind, message = Kind.CRASH, ""
    # Libraries print an error and then abort or exit. Before other signals, output is just output.
    if how == "SIGABRT" or (status > 0 and not how.startswith("SIG")):
        last_words = re.findall(r"what\(\): +(.*)", outcome.output)
        kind, message = classify(outcome.output) or (kind, last_words[-1] if last_words else "")
    location = stacks.location(outcome.stacks, test_file) or test_file.name
    return Failure(kind, outcome.rank, how, location, message, outcome.output, outcome.at)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _from_hang(step: Step, seconds: float, test_file: Path) -> Failure:
    culprit = hangs.culprit(step.ranks)
    shown = culprit or next(each for each in step.ranks if each.stuck)
    return Failure(
        Kind.HANG,
        culprit.rank if culprit else None,
        f"timeout after {seconds:g} s",
        stacks.location(shown.stacks, test_file) or test_file.name,
        "" if shown.stuck else "it finished, and left the others waiting for it",
    )


def _blame_the_absent(echo: Failure, step: Step, complainers: set[int | None]) -> Failure:
    """A rank that reports a timeout or a lost peer was waiting; the culprit is one that was not."""
    if len(step.ranks) == 1:
        return echo
    absent = [
        outcome.rank
        for outcome in step.ranks
        if outcome.rank not in complainers and not stacks.is_waiting(outcome)
    ]
    return replace(
        echo,
        rank=absent[0] if len(absent) == 1 else None,
        detail=", ".join(filter(None, [f"seen by rank {echo.rank}", echo.detail])),
    )
