"""What the ranks have printed and logged, as the sections of a report. Equal texts are folded."""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import RunResult, Section
from pytest_cudarepro._isolation.protocol.messages import Report
from pytest_cudarepro._util.text import name_ranks, ranks_by_value

_MOST_SECTIONS = 4
_LINES_OF_THE_FIRST = 12
_LINES_OF_OTHERS = 4


def whole(result: RunResult, when: Phase) -> list[tuple[str, str]]:
    """All the text of all ranks, as pairs of a title and a text."""
    by_title, of_no_rank = _by_title(result, when)
    sections = []
    for title, texts in by_title.items():
        for text, ranks in ranks_by_value(texts).items():
            if result.ranks == 1:
                sections.append((title, text))
            else:
                sections.append((f"{title} ({name_ranks(ranks)})", text))
    return sections + of_no_rank


def brief(result: RunResult, when: Phase, blamed: int | None) -> list[tuple[str, str]]:
    """The last lines of the blamed rank, and then of a few others."""
    by_title, of_no_rank = _by_title(result, when)
    of_blamed = []
    of_others = []
    for title, texts in by_title.items():
        if blamed in texts and len(set(texts.values())) > 1:
            of_blamed.append((f"{title} (rank {blamed})", texts.pop(blamed)))
        for ranks, label in _alike_but_for_numbers(texts):
            section = (f"{title} ({label})", texts[ranks[0]])
            if blamed in ranks:
                of_blamed.append(section)
            else:
                of_others.append(section)
    folded = of_blamed + of_others

    sections = []
    most_lines = _LINES_OF_THE_FIRST
    for title, text in folded[:_MOST_SECTIONS]:
        sections.append((title, _last_lines(text, most_lines)))
        most_lines = _LINES_OF_OTHERS
    if hidden := len(folded) - len(sections):
        sections.append(("More output", f"{hidden} more sections are in {result.folder}"))
    return sections + of_no_rank


def _alike_but_for_numbers(texts: dict[int, str]) -> Iterator[tuple[list[int], str]]:
    """Each group of ranks whose texts differ at most in their numbers, with a label for it."""
    without_numbers = {rank: re.sub(r"\d+", "", text) for rank, text in texts.items()}
    for ranks in ranks_by_value(without_numbers).values():
        if len({texts[rank] for rank in ranks}) == 1:
            yield ranks, name_ranks(ranks)
        else:
            yield ranks, f"rank {ranks[0]}; {name_ranks(ranks[1:])} with other numbers"


def _by_title(
    result: RunResult, when: Phase
) -> tuple[dict[str, dict[int, str]], list[tuple[str, str]]]:
    """Each rank's text under each title, and the sections that belong to no rank."""
    by_title: dict[str, dict[int, str]] = {}
    of_no_rank = []
    for title, text, rank in _sections_until(result, when):
        if rank is None:
            of_no_rank.append((title, text))
            continue
        texts = by_title.setdefault(title, {})
        if rank in texts:
            texts[rank] += f"\n{text}"
        else:
            texts[rank] = text
    return by_title, of_no_rank


def latest_reports(result: RunResult, when: Phase) -> dict[int, Report]:
    """Each rank's last report up to this phase. It has the earlier sections and properties too."""
    latest = {}
    for name, phase in result.phases.items():
        for outcome in phase.step.ranks:
            if outcome.report:
                latest[outcome.rank] = outcome.report
        if name == when:
            break
    return latest


def _sections_until(result: RunResult, when: Phase) -> list[Section]:
    sections = []
    for rank, report in latest_reports(result, when).items():
        for title, text in report.data["sections"]:
            sections.append(Section(title, text, rank))
    if when != "setup" or "call" not in result.phases:
        sections += result.output
    return sections


def _last_lines(text: str, most: int) -> str:
    lines = text.splitlines(keepends=True)
    if len(lines) <= most + 1:
        return text
    return f"[... {len(lines) - most:,} earlier lines ...]\n{''.join(lines[-most:])}"
