"""A failure in words, whether of a test, a capture or a log. What ranks share is said once."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from pytest_cudarepro._diagnosis import wait_text
from pytest_cudarepro._explain.as_json import fold_echoes
from pytest_cudarepro._explain.stack_text import describe_stacks
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.failure import Boundary, Failure, Link, LogLine
from pytest_cudarepro._facts.rank_state import RankStates
from pytest_cudarepro._plan.names import SEED_VARIABLE
from pytest_cudarepro._util.privacy import is_shareable
from pytest_cudarepro._util.text import first_few, name_ranks, one_line, ranks_by_value

FEW_RANKS = 4
"""The report on more ranks than this is brief."""
MOST_LINES = 6
"""Of each list in a brief explanation."""
_MOST_MESSAGES = 2
_MOST_ECHOES = 12
_SET_PER_RANK = ("NCCL_HOSTID",)
_RULE = re.compile(r"={8,}|-{8,}")
"""Launchers draw these across their messages."""


def explain(failure: Failure, *, brief: bool = False) -> str:
    """A `brief` explanation has a bounded length, however many ranks there are."""
    most = MOST_LINES if brief else None
    lines = [failure.headline, *(f"  {line}" for line in _details(failure))]
    lines += first_few(list(_related_errors(failure, brief)), most, "  and {} more errors")
    if failure.printed:  # otherwise the ranks themselves have told of their errors
        lines += first_few(list(_echoes(failure.echoes)), _MOST_ECHOES, "  and {} more")
    lines += failure.notes
    if failure.boundary:
        lines.append(describe_boundary(failure.boundary))
    for situation in failure.situations:
        lines += wait_text.describe(situation, failure.number, most)
        lines += describe_stacks(situation.states, failure.number, brief=brief)
    for situation in failure.situations[:1]:
        lines += _variables(situation.states, most)
    seeded = [situation for situation in failure.situations if situation.states.seed is not None]
    for situation in seeded[:1]:
        lines += _how_to_repeat(situation.states)
    return "\n".join(lines)


def describe_boundary(boundary: Boundary) -> str:
    if not boundary.passing:
        return f"fails at {boundary.failing}; no passing example was found near it"
    text = f"fails at {boundary.failing}, passes at {' and at '.join(boundary.passing)}"
    if boundary.unchanged:
        text += f" (with {boundary.unchanged})"
    return text


def _details(failure: Failure) -> Iterator[str]:
    if failure.message:
        yield one_line(failure.message, 400)
    yield from failure.evidence
    if failure.rank_note and failure.rank is None and failure.process is None:
        yield f"(rank unknown: {failure.rank_note})"
    elif failure.rank_note:
        yield f"({failure.rank_note})"
    if failure.op:
        yield call_text.op(failure.op)
        yield from call_text.oddities(failure.op)


def _related_errors(failure: Failure, brief: bool) -> Iterator[str]:
    alike: dict[tuple[Link, str], dict[str, list[int]]] = {}
    for link, rank, what, message in failure.related:
        ranks = alike.setdefault((link, what), {}).setdefault(one_line(_RULE.sub(" ", message)), [])
        if rank is not None and rank not in ranks:
            ranks.append(rank)
    for (link, what), messages in alike.items():
        example, its_ranks = next(iter(messages.items()))
        if brief and its_ranks and len(messages) > _MOST_MESSAGES:
            every_rank = {rank for ranks in messages.values() for rank in ranks}
            who = failure.roster.one(its_ranks[0])
            messages = {f"for example, on {who}: {example}": list(every_rank)}
        for message, ranks in messages.items():
            parts = [part for part in (what, message) if part]
            if ranks:
                parts.insert(0, failure.roster.name(ranks))
            yield f"  {link} {': '.join(parts)}"


def _echoes(echoes: Sequence[LogLine]) -> Iterator[str]:
    for first, ranks, count in fold_echoes(echoes):
        details = [first.place]
        if ranks:
            details.append(one_line(name_ranks(ranks), 60))
        if count > 1:
            details.append(f"{count} times")
        yield f"  echo ({', '.join(details)}): {one_line(first.text, 120)}"


def _variables(states: RankStates, most: int | None) -> list[str]:
    ranks, who, lines = states.ranks, states.roster.name, []
    for name in sorted({name for state in ranks.values() for name in state.variables}):
        values = ranks_by_value({rank: state.variables.get(name) for rank, state in ranks.items()})
        is_ours = name in _SET_PER_RANK and all("cudarepro" in (value or "") for value in values)
        if len(values) > 1 and not is_ours:
            parts = [f"{_shown(name, value)} on {who(of)}" for value, of in values.items()]
            lines.append(f"  {name}: {'; '.join(first_few(parts, most, 'and {} more values'))}")
    if not lines:
        return []
    heading = "variables that differ between ranks"
    if unasked := [rank for rank, state in ranks.items() if not state.has_current_variables]:
        heading += f" (for {who(unasked)}, the values at the start)"
    return [f"{heading}:", *first_few(lines, most, "  and {} more")]


def _shown(name: str, value: str | None) -> str:
    if value is None:
        return "unset"
    if is_shareable(name, value):
        return repr(value)
    return "set (not shown)"


def _how_to_repeat(states: RankStates) -> list[str]:
    if states.seed is None:
        return []
    by_seed = ranks_by_value({rank: state.hash_seed for rank, state in states.ranks.items()})
    seeds = [f"PYTHONHASHSEED={seed} on {name_ranks(ranks)}" for seed, ranks in by_seed.items()]
    listed = "; ".join(first_few(seeds, _MOST_MESSAGES, "and {} more"))
    return [f"{SEED_VARIABLE}={states.seed} repeats the random numbers and hash seeds ({listed})"]
