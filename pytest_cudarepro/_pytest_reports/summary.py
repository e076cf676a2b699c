"""The closing table of verdicts, and what did not run."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import pytest
from packaging.utils import canonicalize_name

from pytest_cudarepro._diagnosis.rates import Rate
from pytest_cudarepro._diagnosis.verdicts import Verdict, short_name
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util.text import counted, in_natural_order, one_line

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

WIDTH = 100
_WIDEST_NAME = 44
_FEW_CLEAN_TESTS = 5
_FEW_LINES = 4
_COLOURS = {
    "regressed": "red",
    "different-failure": "red",
    "fixed": "green",
    "reproduced": "yellow",
    "demonstrated": "yellow",
}


class _Repro(NamedTuple):
    bug: str
    file: str
    test: str
    facts: ReportFacts

    @property
    def name(self) -> str:
        return one_line(f"{self.bug} {self.test}")


class Summary:
    def __init__(self) -> None:
        self._facts: dict[str, ReportFacts] = {}

    def add(self, report: pytest.TestReport) -> None:
        self._facts[report.nodeid] = ReportFacts.of(report)

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        in_full = terminalreporter.hasopt("s") or terminalreporter.verbosity > 0
        lines = list(closing_lines(self._facts, in_full=in_full))
        if lines:
            terminalreporter.write_sep("=", "cudarepro")
        for line, colour in lines:
            terminalreporter.write_line(line, **({colour: True} if colour else {}))


def closing_lines(
    tests: Mapping[str, ReportFacts], *, in_full: bool = False
) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour, from the facts of each node id."""
    repros = [
        _Repro(one_line(short_name(facts.url)), file.rpartition("/")[2], test, facts)
        for nodeid, facts in tests.items()
        for file, _, test in [nodeid.partition("::")]
        if facts.url and facts.verdict
    ]
    order: list[str | None] = [verdict.value for verdict in Verdict]
    repros.sort(key=lambda each: (order.index(each.facts.verdict), in_natural_order(each.name)))
    yield from _table([each for each in repros if each.facts.verdict != Verdict.NOT_RUN.value])
    remarks = [
        *_not_run(repros, in_full),
        *_totals("regression test", [each for each in repros if not each.facts.rebuilt]),
        *_totals("rebuilt pattern", [each for each in repros if each.facts.rebuilt]),
        *_rates(
            {nodeid: facts.rate for nodeid, facts in tests.items() if facts.rate and not facts.url}
        ),
        *_lack_of_hardware(list(tests.values()), in_full),
        *_adoption(list(tests.values())),
    ]
    if controls := [nodeid for nodeid, facts in tests.items() if facts.control and facts.failed]:
        remarks += _wrapped("The verdicts of a bug mean little while its control fails:")
        for nodeid in sorted(controls, key=in_natural_order):
            remarks += _wrapped(nodeid, "  ")
    yield from ((line, None) for line in remarks)
    # A notice stays on one line, so that a search of the output finds it.
    for notice in dict.fromkeys(each for facts in tests.values() for each in facts.notices):
        yield notice, None


def _table(repros: list[_Repro]) -> Iterator[tuple[str, str | None]]:
    if not repros:
        return
    names = max([3, *(len(each.name) for each in repros if len(each.name) <= _WIDEST_NAME)])
    verdicts = max(len("verdict"), *(len(each.facts.verdict or "") for each in repros))
    yield f"{'bug':{names}}  {'verdict':{verdicts}}  reason", None
    for each in repros:
        verdict, reason = each.facts.verdict or "", one_line(each.facts.reason or "", 400)
        name, lines = each.name, []
        if len(name) > names:
            name, lines = "", _wrapped(name)
        start = f"{name:{names}}  {verdict:{verdicts}}  "
        if len(start + reason) > WIDTH:
            reason = reason.replace(f" in {each.file}:", " at line ")
        lines += _wrapped(reason, start, " " * len(start))
        yield from ((line, _COLOURS.get(verdict)) for line in lines)


def _not_run(repros: list[_Repro], in_full: bool) -> Iterator[str]:
    skipped = [each for each in repros if each.facts.verdict == Verdict.NOT_RUN.value]
    if not skipped:
        return
    found = {each.facts.found_hardware for each in skipped} - {None}
    common = found.pop() if len(found) == 1 else None
    listed = list(_each_need(skipped, repros, common))
    is_brief = len(listed) > _FEW_LINES and not in_full
    heading = f"{len(skipped)} of {counted(len(repros), 'repro')} did not run"
    heading += "; -rs lists them." if is_brief else "."
    yield from _wrapped(heading + (f" Hardware found: {common}" if common else ""))
    yield from _in_brief([each.facts for each in skipped]) if is_brief else listed


def _each_need(skipped: list[_Repro], repros: list[_Repro], found: str | None) -> Iterator[str]:
    by_need: dict[str, list[_Repro]] = {}
    for each in skipped:
        reason = (each.facts.reason or "").replace(f"; found {found}", "")
        by_need.setdefault(one_line(reason, 400), []).append(each)
    tests_of_bug = Counter(each.bug for each in repros)
    for need in sorted(by_need, key=lambda need: (-len(by_need[need]), in_natural_order(need))):
        here = Counter(each.bug for each in by_need[need])
        names = (e.bug if here[e.bug] == tests_of_bug[e.bug] else e.name for e in by_need[need])
        text = f"{need}: {', '.join(dict.fromkeys(names))}"
        yield from _wrapped(text, f"{len(by_need[need]):5} not-run, ", " " * 8)


def _in_brief(skipped: list[ReportFacts]) -> Iterator[str]:
    hardware = Counter(facts.missing_hardware for facts in skipped if facts.missing_hardware)
    if hardware:
        [(commonest, _)] = hardware.most_common(1)
        text = f"for lack of hardware, most often of {one_line(commonest)}"
        yield from _wrapped(text, f"{hardware.total():5} ", " " * 8)
    packages = _most_wanted([each for facts in skipped for each in facts.to_install])
    helped = sum(bool(facts.to_install) and set(facts.to_install) <= packages for facts in skipped)
    if helped:  # on one line, to be copied
        yield f"{helped:5} would run after: pip install {shlex.join(sorted(packages))}"
    if others := len(skipped) - hardware.total() - helped:
        yield f"{others:5} for other reasons"


def _most_wanted(requirements: list[str]) -> set[str]:
    """One for each package, since two may exclude each other."""
    chosen: dict[str, str] = {}
    for requirement, _ in Counter(sorted(requirements)).most_common():
        chosen.setdefault(canonicalize_name(re.split(r"[<>=!~ ]", requirement)[0]), requirement)
    return set(chosen.values())


def _totals(sort: str, repros: list[_Repro]) -> list[str]:
    counts = Counter(each.facts.verdict for each in repros)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return _wrapped(f"{counted(len(repros), sort)}: {verdicts}") if repros else []


def _rates(tests: Mapping[str, str]) -> Iterator[str]:
    """Of the repeated tests that have no row in the table."""
    rates = {nodeid: Rate.parse(tests[nodeid]) for nodeid in sorted(tests, key=in_natural_order)}
    clean = Counter(rate for rate in rates.values() if not rate.failed)
    for nodeid, rate in rates.items():
        if rate.failed or clean[rate] <= _FEW_CLEAN_TESTS:
            yield from _wrapped(f"{one_line(nodeid)}: {rate.in_words}")
    for rate, count in clean.items():
        if count > _FEW_CLEAN_TESTS:
            yield from _wrapped(f"{count} tests each {rate.in_words}")


def _lack_of_hardware(tests: list[ReportFacts], in_full: bool) -> Iterator[str]:
    lacking = [facts for facts in tests if facts.missing_hardware]
    if not lacking:
        return
    # The needs of repros, and so of their controls, have just been listed.
    has_news = any(not (facts.url or facts.control) for facts in lacking)
    ending = ":" if has_news else "."
    yield f"{counted(len(lacking), 'test')} did not run for lack of hardware{ending}"
    counts = Counter(facts.missing_hardware or "" for facts in lacking if has_news)
    in_order = sorted(counts, key=lambda needs: (-counts[needs], in_natural_order(needs)))
    shown = in_order if in_full or len(in_order) <= _FEW_LINES else in_order[: _FEW_LINES - 1]
    for needs in shown:
        start = f"{counts[needs]:5} {'needs' if counts[needs] == 1 else 'need'} "
        yield from _wrapped(needs, start, " " * 8)
    if others := sum(counts[needs] for needs in in_order[len(shown) :]):
        yield f"{others:5} have other needs, which -rs lists"


def _adoption(tests: list[ReportFacts]) -> Iterator[str]:
    counts = Counter(facts.adoption for facts in tests if facts.adoption)
    if not counts:
        return
    line = f"--adopt-ranks: {counts['adopted']} adopted, {counts['left']} left to their own harness"
    if others := counts["no harness"]:
        line += f", {counted(others, 'other test')} left as usual"
    yield line


def _wrapped(text: str, first: str = "", later: str = "  ") -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
