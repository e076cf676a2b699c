"""From the outcomes of all ranks to one failure: a kind, a rank and a headline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._diagnosis import evidence, hangs, waits
from pytest_cudarepro._diagnosis.evidence import Evidence
from pytest_cudarepro._diagnosis.reading import describe_status, of_rank
from pytest_cudarepro._diagnosis.scene import scene_of
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.protocol import stacks
from pytest_cudarepro._isolation.protocol.outcome import Step
from pytest_cudarepro._util.text import name_ranks, ranks_by_value

_TOO_CLOSE_TO_ORDER_SECONDS = 0.001


def diagnose(step: Step, test_file: Path, seed: int) -> Failure | None:
    failures = [failure for each in step.ranks if (failure := of_rank(each, test_file))]
    hang = None if step.timed_out_after is None else hangs.of_step(step, test_file)
    cause = _among_ranks(failures, step, test_file) if failures else hang
    if cause is None:
        return None
    scene = scene_of(step.ranks, test_file, seed)
    if cause is hang:
        texts = [cause.message, *waits.describe(scene.waits), *(r.stacks for r in step.ranks)]
        cause = replace(cause, text="\n".join(texts))
    elif hang:
        cause = replace(cause.listing("then", hang), others=(*cause.others, hang))
    departures = (
        f"{name_ranks(ranks)} had ended ({describe_status(status)}), which the test allows"
        for status, ranks in ranks_by_value(step.departed).items()
    )
    return replace(cause.noting(*departures), scenes=(scene,))


def root_cause(failures: Sequence[Failure]) -> Failure:
    """The earliest failure that is not merely the echo of another rank's."""

    def as_evidence(failure: Failure) -> Evidence:
        # A death came before the error of any rank that found it dead.
        noticed = (
            each.at - 1e-9
            for each in failures
            if failure.report is None and each.report and failure.rank in each.report.gone
        )
        at = min([failure.at, *noticed])
        kind = Kind.COLLECTIVE_TIMEOUT if failure.is_a_timeout else failure.kind
        return Evidence(kind, failure.rank, at, follows_a_peer=failure.follows_a_peer)

    return failures[evidence.cause(list(map(as_evidence, failures)), is_dated=True)]


def _among_ranks(failures: list[Failure], step: Step, test_file: Path) -> Failure:
    first, sorts = root_cause(failures), {each.rank or 0: _sort(each) for each in failures}
    all_by_themselves = len(failures) == len(step.ranks) > 1 and not any(
        map(_is_reaction, failures)
    )
    odd = evidence.odd_rank(sorts) if all_by_themselves else None
    on_all_ranks = all_by_themselves and bool(first.origin) and len(set(sorts.values())) == 1
    if on_all_ranks:
        first = failures[0]
    elif odd is not None and not _is_echo(only := failures[list(sorts).index(odd)], first):
        first = only
    rest = [failure for failure in failures if failure is not first]
    independent = [each for each in rest if not _is_echo(each, first)]
    cause = replace(first, on_all_ranks=on_all_ranks, others=(*first.others, *independent))
    for each in rest:
        if not (on_all_ranks and each.message == first.message):
            is_alike = _sort(each) == _sort(first) or odd is not None
            cause = cause.listing(
                "also" if is_alike and not _is_echo(each, first) else "then", each
            )
    if cause.is_a_wait:
        return _blame_the_absent(cause, step, {failure.rank for failure in failures}, test_file)
    rivals = [
        each.rank or 0
        for each in [first, *independent]
        if abs(each.at - first.at) < _TOO_CLOSE_TO_ORDER_SECONDS and not _is_reaction(each)
    ]
    if len(rivals) > 1 and not on_all_ranks and first.rank != odd:
        return cause.noting(f"{name_ranks(rivals)} failed at the same moment; any may be the cause")
    return cause


def _sort(failure: Failure) -> object:
    return failure.kind, failure.location, failure.origin


def _is_reaction(failure: Failure) -> bool:
    return failure.is_collateral or bool(failure.report and failure.report.gone)


def _is_echo(failure: Failure, cause: Failure) -> bool:
    is_of_nccl = failure.kind is Kind.NCCL_ERROR and cause.kind is not Kind.NCCL_ERROR
    return (failure.is_collateral or is_of_nccl) and not any(
        each.missing_name for each in failure.with_others()
    )


def _blame_the_absent(
    echo: Failure, step: Step, complainers: set[int | None], test_file: Path
) -> Failure:
    """A rank that reports a timeout or a lost peer was waiting; the culprit is one that was not."""
    if len(step.ranks) == 1 or step.departed:  # the loss of such a rank is for the test to handle
        return echo
    ranks = {outcome.rank: outcome for outcome in step.ranks}
    waiting = complainers | {outcome.rank for outcome in step.ranks if stacks.is_waiting(outcome)}
    absent = evidence.absent_rank(ranks, waiting)
    culprit = None if absent is None else ranks[absent]
    blamed = replace(
        echo,
        rank=absent,
        seen_by=echo.rank,
        location=(culprit and waits.location(culprit, test_file)) or echo.location,
    )
    if ended := [rank for rank, outcome in ranks.items() if outcome.stuck and rank not in waiting]:
        return blamed.noting(
            f"The plugin ended {name_ranks(ended)}, so any later error there is missing."
        )
    return blamed
