"""What the ranks have printed and logged, as the sections of a report. Equal texts are folded."""

from __future__ import annotations

import re

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import RunResult, Section
from pytest_cudarepro._util.text import name_ranks, ranks_by_value

_MOST_SECTIONS = 4
_LINES_OF_THE_FIRST, _LINES_OF_OTHERS = 12, 4


def whole(result: RunResult, when: Phase) -> list[tuple[str, str]]:
    titles, own = _by_title(result, when)
    if result.ranks == 1:
        return [(title, text) for title, texts in titles.items() for text in texts.values()] + own
    return [
        (f"{title} ({name_ranks(ranks)})", text)
        for title, texts in titles.items()
        for text, ranks in ranks_by_value(texts).items()
    ] + own


def brief(result: RunResult, when: Phase, blamed: int | None) -> list[tuple[str, str]]:
    """The last lines of the blamed rank, and then of a few others."""
    titles, own = _by_title(result, when)
    folded: list[tuple[bool, str, str]] = []
    for title, texts in titles.items():
        if blamed in texts and len(set(texts.values())) > 1:
            folded.append((False, f"{title} (rank {blamed})", texts.pop(blamed)))
        shapes = {rank: re.sub(r"\d+", "", text) for rank, text in texts.items()}
        for ranks in ranks_by_value(shapes).values():
            label = name_ranks(ranks)
            if len({texts[rank] for rank in ranks}) > 1:
                label = f"rank {ranks[0]}; {name_ranks(ranks[1:])} with other numbers"
            folded.append((blamed not in ranks, f"{title} ({label})", texts[ranks[0]]))
    folded.sort(key=lambda section: section[0])
    sections = [
        (title, _last_lines(text, _LINES_OF_OTHERS if position else _LINES_OF_THE_FIRST))
        for position, (_, title, text) in enumerate(folded[:_MOST_SECTIONS])
    ]
    if hidden := len(folded) - len(sections):
        sections.append(("More output", f"{hidden} more sections are in {result.folder}"))
    return sections + own


def _by_title(
    result: RunResult, when: Phase
) -> tuple[dict[str, dict[int, str]], list[tuple[str, str]]]:
    """Each rank's text under each title, and the sections that belong to no rank."""
    latest: dict[int, list[tuple[str, str]]] = {}
    for name, phase in result.phases.items():
        latest |= {
            each.rank: each.report.data["sections"] for each in phase.step.ranks if each.report
        }
        if name == when:
            break
    sections = [Section(title, text, rank) for rank, own in latest.items() for title, text in own]
    if when != "setup" or "call" not in result.phases:
        sections += result.output
    titles: dict[str, dict[int, str]] = {}
    for title, text, rank in sections:
        if rank is not None:
            texts = titles.setdefault(title, {})
            texts[rank] = f"{texts[rank]}\n{text}" if rank in texts else text
    return titles, [(title, text) for title, text, rank in sections if rank is None]


def _last_lines(text: str, most: int) -> str:
    lines = text.splitlines(keepends=True)
    if len(lines) <= most + 1:
        return text
    return f"[... {len(lines) - most:,} earlier lines ...]\n{''.join(lines[-most:])}"
