"""The closing table of verdicts, and what did not run."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pytest
from packaging.utils import canonicalize_name

from pytest_cudarepro._diagnosis.rates import Rate
from pytest_cudarepro._diagnosis.verdicts import Verdict, short_name
from pytest_cudarepro._explain import checked
from pytest_cudarepro._pytest_reports import step_summary
from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._util.text import counted, in_natural_order, one_line

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

WIDTH = 100
_WIDEST_NAME = 44
_FEW_CLEAN_TESTS = 5
_FEW_LINES = 4
_LONGEST_REASON = 400
_UNDER_A_COUNT = " " * 8
_COLOURS = {
    "regressed": "red",
    "different-failure": "red",
    "fixed": "green",
    "reproduced": "yellow",
    "demonstrated": "yellow",
}


@dataclass(frozen=True, kw_only=True)
class _Repro:
    """A test that has a verdict."""

    bug: str
    file: str
    test: str
    verdict: str
    reason: str
    facts: ReportFacts

    @property
    def name(self) -> str:
        return one_line(f"{self.bug} {self.test}")


class Summary:
    """A pytest plugin that keeps the facts of each test, and prints the closing section."""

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
            if colour:
                terminalreporter.write_line(line, **{colour: True})
            else:
                terminalreporter.write_line(line)
        step_summary.add(terminalreporter, [line for line, _ in lines])


def closing_lines(
    tests: Mapping[str, ReportFacts], *, in_full: bool = False
) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour, from the facts of each node id."""
    repros = _repros_in_order(tests)
    all_facts = list(tests.values())
    yield from _table([repro for repro in repros if repro.verdict != Verdict.NOT_RUN.value])
    remarks = [
        *_not_run(repros, in_full),
        *_totals("regression test", [repro for repro in repros if not repro.facts.rebuilt]),
        *_totals("rebuilt pattern", [repro for repro in repros if repro.facts.rebuilt]),
        *_rates(tests),
        *_lack_of_hardware(all_facts, in_full),
        *_adoption(all_facts),
        *_checked(all_facts),
        *_failed_controls(tests),
        *_notices(all_facts),
    ]
    for line in remarks:
        yield line, None


def _repros_in_order(tests: Mapping[str, ReportFacts]) -> list[_Repro]:
    """The tests that have a verdict, by verdict and then by name."""
    repros = []
    for nodeid, facts in tests.items():
        if not facts.url or not facts.verdict:
            continue
        path, _, test = nodeid.partition("::")
        repro = _Repro(
            bug=one_line(short_name(facts.url)),
            file=path.rpartition("/")[2],
            test=test,
            verdict=facts.verdict,
            reason=facts.reason or "",
            facts=facts,
        )
        repros.append(repro)
    order = [verdict.value for verdict in Verdict]
    repros.sort(key=lambda repro: (order.index(repro.verdict), in_natural_order(repro.name)))
    return repros


def _table(repros: list[_Repro]) -> Iterator[tuple[str, str | None]]:
    if not repros:
        return
    name_width = len("bug")
    verdict_width = len("verdict")
    for repro in repros:
        verdict_width = max(verdict_width, len(repro.verdict))
        if len(repro.name) <= _WIDEST_NAME:
            name_width = max(name_width, len(repro.name))
    yield f"{'bug':{name_width}}  {'verdict':{verdict_width}}  reason", None
    for repro in repros:
        for line in _row(repro, name_width, verdict_width):
            yield line, _COLOURS.get(repro.verdict)


def _row(repro: _Repro, name_width: int, verdict_width: int) -> Iterator[str]:
    name = repro.name
    if len(name) > name_width:
        yield from _wrapped(name)
        name = ""
    start = f"{name:{name_width}}  {repro.verdict:{verdict_width}}  "
    reason = one_line(repro.reason, _LONGEST_REASON)
    if len(start + reason) > WIDTH:
        reason = reason.replace(f" in {repro.file}:", " at line ")
    yield from _wrapped(reason, start, " " * len(start))


def _not_run(repros: list[_Repro], in_full: bool) -> Iterator[str]:
    skipped = [repro for repro in repros if repro.verdict == Verdict.NOT_RUN.value]
    if not skipped:
        return
    # Hardware that is the same in every reason is named once, in the heading.
    all_found = {repro.facts.found_hardware for repro in skipped} - {None}
    found = None
    if len(all_found) == 1:
        found = all_found.pop()
    heading = f"{len(skipped)} of {counted(len(repros), 'repro')} did not run"
    lines = list(_by_need(skipped, repros, found))
    if in_full or len(lines) <= _FEW_LINES:
        heading += "."
    else:
        heading += "; -rs lists them."
        lines = list(_in_brief([repro.facts for repro in skipped]))
    if found:
        heading += f" Hardware found: {found}"
    yield from _wrapped(heading)
    yield from lines


def _by_need(skipped: list[_Repro], repros: list[_Repro], found: str | None) -> Iterator[str]:
    """Each need, the commonest first, with the repros that did not run for lack of it."""
    by_need: dict[str, list[_Repro]] = {}
    for repro in skipped:
        reason = repro.reason.replace(f"; found {found}", "")
        by_need.setdefault(one_line(reason, _LONGEST_REASON), []).append(repro)
    tests_of_bug = Counter(repro.bug for repro in repros)
    for need in sorted(by_need, key=lambda need: (-len(by_need[need]), in_natural_order(need))):
        in_need = by_need[need]
        tests_in_need = Counter(repro.bug for repro in in_need)
        names = []
        for repro in in_need:
            if tests_in_need[repro.bug] == tests_of_bug[repro.bug]:
                names.append(repro.bug)
            else:
                names.append(repro.name)
        text = f"{need}: {', '.join(dict.fromkeys(names))}"
        yield from _wrapped(text, f"{len(in_need):5} not-run, ", _UNDER_A_COUNT)


def _in_brief(skipped: list[ReportFacts]) -> Iterator[str]:
    """How many repros lack hardware, how many lack only packages, and how many are left."""
    hardware = Counter(facts.missing_hardware for facts in skipped if facts.missing_hardware)
    if hardware:
        [(commonest, _)] = hardware.most_common(1)
        text = f"for lack of hardware, most often of {one_line(commonest)}"
        yield from _wrapped(text, f"{hardware.total():5} ", _UNDER_A_COUNT)
    packages = _most_wanted(skipped)
    helped = 0
    for facts in skipped:
        if facts.to_install and packages.issuperset(facts.to_install):
            helped += 1
    if helped:  # on one line, to be copied
        yield f"{helped:5} would run after: pip install {shlex.join(sorted(packages))}"
    if others := len(skipped) - hardware.total() - helped:
        yield f"{others:5} for other reasons"


def _most_wanted(skipped: list[ReportFacts]) -> set[str]:
    """The commonest requirement of each missing package. Two of one may exclude each other."""
    requirements: list[str] = []
    for facts in skipped:
        requirements += facts.to_install
    chosen: dict[str, str] = {}
    for requirement, _ in Counter(sorted(requirements)).most_common():
        package = re.split(r"[<>=!~ ]", requirement)[0]
        chosen.setdefault(canonicalize_name(package), requirement)
    return set(chosen.values())


def _totals(sort: str, repros: list[_Repro]) -> list[str]:
    if not repros:
        return []
    counts = Counter(repro.verdict for repro in repros)
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    return _wrapped(f"{counted(len(repros), sort)}: {verdicts}")


def _rates(tests: Mapping[str, ReportFacts]) -> Iterator[str]:
    """The rates of the repeated tests that have no row in the table."""
    repeated = {}
    for nodeid, facts in tests.items():
        if facts.rate and not facts.url:
            repeated[nodeid] = Rate.parse(facts.rate)
    rates = {nodeid: repeated[nodeid] for nodeid in sorted(repeated, key=in_natural_order)}
    clean = Counter(rate for rate in rates.values() if not rate.failed)
    for nodeid, rate in rates.items():
        if rate.failed or clean[rate] <= _FEW_CLEAN_TESTS:
            yield from _wrapped(f"{one_line(nodeid)}: {rate.in_words}")
    for rate, count in clean.items():
        if count > _FEW_CLEAN_TESTS:
            yield from _wrapped(f"{count} tests each {rate.in_words}")


def _lack_of_hardware(tests: list[ReportFacts], in_full: bool) -> Iterator[str]:
    counts = Counter(facts.missing_hardware for facts in tests if facts.missing_hardware)
    if not counts:
        return
    heading = f"{counted(counts.total(), 'test')} did not run for lack of hardware"
    if all(facts.url or facts.control for facts in tests if facts.missing_hardware):
        # The needs of repros, and so of their controls, have just been listed.
        yield f"{heading}."
        return
    yield f"{heading}:"
    shown = sorted(counts, key=lambda needs: (-counts[needs], in_natural_order(needs)))
    if not in_full and len(shown) > _FEW_LINES:
        shown = shown[: _FEW_LINES - 1]
    others = counts.total()
    for needs in shown:
        verb = "need"
        if counts[needs] == 1:
            verb = "needs"
        yield from _wrapped(needs, f"{counts[needs]:5} {verb} ", _UNDER_A_COUNT)
        others -= counts[needs]
    if others:
        yield f"{others:5} have other needs, which -rs lists"


def _adoption(tests: list[ReportFacts]) -> Iterator[str]:
    counts = Counter(facts.adoption for facts in tests if facts.adoption)
    if not counts:
        return
    line = f"--adopt-ranks: {counts['adopted']} adopted, {counts['left']} left to their own harness"
    if others := counts["no harness"]:
        line += f", {counted(others, 'other test')} left as usual"
    yield line


def _checked(tests: list[ReportFacts]) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for facts in tests:
        counts.update(facts.checked)
    for line in checked.describe(counts.keys(), counts):
        yield from _wrapped(line)


def _failed_controls(tests: Mapping[str, ReportFacts]) -> Iterator[str]:
    controls = [nodeid for nodeid, facts in tests.items() if facts.control and facts.failed]
    if controls:
        yield from _wrapped("The verdicts of a bug mean little while its control fails:")
    for nodeid in sorted(controls, key=in_natural_order):
        yield from _wrapped(nodeid, "  ")


def _notices(tests: list[ReportFacts]) -> list[str]:
    """Each notice once. None is wrapped, so that a search of the output finds it."""
    notices: list[str] = []
    for facts in tests:
        notices += facts.notices
    return list(dict.fromkeys(notices))


def _wrapped(text: str, first: str = "", later: str = "  ") -> list[str]:
    return textwrap.wrap(
        text, WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
