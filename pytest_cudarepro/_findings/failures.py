"""From findings to one failure, and that failure's place beside another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.roster import Roster
from pytest_cudarepro._facts.sanitizers import NAN, STREAMS
from pytest_cudarepro._findings.members import name_all, who_is
from pytest_cudarepro._findings.records import Finding
from pytest_cudarepro._util.text import counted, first_few, one_line

_MOST_IN_FULL, _MOST_IN_BRIEF = 2, 5
_LONGEST_LINE = 600
_OF_A_NAN = re.compile(r"\b(nan|inf|infinit\w+|(non-?|not )finite)s?\b", re.IGNORECASE)
_NOT_OUTVOTED = "the ranks differ, and none is outvoted"


def by_topic(findings: Iterable[Finding]) -> list[list[Finding]]:
    """The likeliest cause comes first. A race explains what follows, whenever it was found."""
    topics: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (finding.tool != STREAMS, finding.at)):
        topics.setdefault(f"{finding.topic} {finding.is_certain}", []).append(finding)
    for alike in topics.values():
        if alike[0].tool == STREAMS:  # which rank was first to meet it is chance
            alike.sort(key=lambda finding: (finding.blamed and who_is(finding.blamed).rank) or 0)
    return list(topics.values())


def of_findings(findings: Iterable[Finding]) -> Failure | None:
    """The first of the certain ones, with the next few under it."""
    topics = by_topic(finding for finding in findings if finding.is_certain)
    if not topics:
        return None
    first, *others = map(of_topic, topics)
    notes = []
    for other in others[:_MOST_IN_FULL]:
        notes += [f"also {other.headline}", *(f"  {line}" for line in _lines_of(other))]
    brief = [f"also {other.summary}" for other in others[_MOST_IN_FULL:]]
    notes += first_few(brief, _MOST_IN_BRIEF, "and {} more findings")
    return replace(first, notes=tuple(notes), text="\n".join([first.text, *notes]))


def of_topic(alike: Sequence[Finding]) -> Failure:
    finding = alike[0]
    details = [one_line(line, _LONGEST_LINE) for line in finding.details]
    writers = [one.blamed for one in alike if one.blamed]
    ranks = {writer.process.rank for writer in writers}
    size = writers[0].process.size if writers else None
    is_on_all_ranks = finding.tool == STREAMS and len(writers) > 1 and len(ranks) == size
    if len(writers) > 1 and not is_on_all_ranks:
        details.append(f"it is the same on {name_all(writers[1:])}")
    failure = Failure(
        Kind.RACE if finding.tool == STREAMS else Kind.WRONG_RESULT,
        None,
        variety=one_line(finding.variety, 40),
        location=finding.where and one_line(finding.where),
        called=finding.called and one_line(finding.called),
        message=finding.message,
        evidence=tuple(details),
        text="\n".join([finding.message, *details]),
        on_all_ranks=is_on_all_ranks,
        found_by=finding.tool,
    )
    if finding.blamed is None:
        return replace(failure, rank_note=_NOT_OUTVOTED)
    named = replace(failure, rank=0).named(Roster({0: who_is(finding.blamed)}))
    # That roster would misname the ranks of any failure that is listed under this one.
    number = finding.blamed.process.test_rank
    return replace(named, roster=Roster(), process_number=None if number is not None else -1)


def warnings_of(findings: Iterable[Finding]) -> list[str]:
    """One text for each of the first few that are only possible."""
    topics = by_topic(finding for finding in findings if not finding.is_certain)
    texts = []
    for failure in map(of_topic, topics):
        headline = failure.headline.replace(failure.what, f"possible {failure.what}")
        texts.append("\n  ".join([headline, *_lines_of(failure)]))
    rest = counted(len(texts) - _MOST_IN_BRIEF, "more possible finding")
    return first_few(texts, _MOST_IN_BRIEF, f"and {rest}")


def together(found: Failure, other: Failure | None) -> Failure:
    """The finding comes first if it explains the other failure, and is otherwise listed."""
    if other is None:
        return found
    if _explains(found, other):
        return replace(found.outweighing(other), roster=other.roster, echoes=other.echoes)
    lines = [f"also {found.headline}", *(f"  {line}" for line in _lines_of(found)), *found.notes]
    return replace(other.noting(*lines), others=(*other.others, found))


def _explains(found: Failure, other: Failure) -> bool:
    if other.kind is Kind.WRONG_RESULT or other.kind is Kind.DEVICE_SIDE_ASSERT:
        return True
    if found.kind is Kind.RACE:
        return other.kind is Kind.ILLEGAL_MEMORY_ACCESS
    says_nan = _OF_A_NAN.search(other.message) is not None
    return found.found_by == NAN and other.kind is Kind.EXCEPTION and says_nan


def _lines_of(failure: Failure) -> list[str]:
    return [one_line(failure.message, _LONGEST_LINE), *failure.evidence]
