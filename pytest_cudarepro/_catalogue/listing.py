"""The catalogue as one entry for each bug, with the verdicts on record."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro._catalogue import records, source
from pytest_cudarepro._catalogue.records import Record
from pytest_cudarepro._diagnosis.verdicts import Verdict, short_name
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._hardware.requirements import describe_needs
from pytest_cudarepro._hardware.versions import release
from pytest_cudarepro._plan.markers import VERSION_KEYS, Bug
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import counted, in_natural_order, one_line

_TOO_COMMON_TO_LOOK_ALIKE = (Kind.CRASH, Kind.EXCEPTION, Kind.HANG, Kind.WRONG_RESULT)
_USUAL_WORDS = "cuda error runtimeerror encountered triggered busy argument segv sigsegv sigabrt"
"""Most errors of a kind have these."""
_MOST_LOOK_ALIKES = 3


@dataclass(frozen=True)
class Repro:
    id: str
    """Its node id within the catalogue's folder."""
    plan: Plan
    bug: Bug


@dataclass(frozen=True)
class Run:
    """What one record says of one bug."""

    torch: str | None
    gpu: str | None
    date: str
    verdicts: dict[str, str]
    versions: dict[str, str]
    """Of the other libraries that the bug rests on."""

    @property
    def machine(self) -> str:
        return f"torch {release(self.torch) or 'unknown'}, {self.gpu or 'CPU'}"

    @property
    def libraries(self) -> str:
        return ", ".join(map(" ".join, self.versions.items()))

    @property
    def setting(self) -> str:
        return ", ".join(filter(None, [self.libraries, self.machine]))

    @property
    def verdict(self) -> str:
        return ", ".join(dict.fromkeys(self.verdicts.values()))


@dataclass(frozen=True)
class Entry:
    url: str
    project: str
    symptom: str
    explanation: str
    repros: tuple[Repro, ...]
    runs: tuple[Run, ...]

    @property
    def name(self) -> str:
        return short_name(self.url)

    @property
    def file(self) -> str:
        return self.repros[0].id.partition("::")[0]

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(kind.value for each in self.repros for kind in each.bug.expect))

    @property
    def cause(self) -> str:
        """The least certain of its repros' labels."""
        labels = {each.bug.cause for each in self.repros}
        return next(label for label in ("hypothesis", "induced", "confirmed") if label in labels)

    @property
    def rebuilt(self) -> bool:
        return all(each.bug.rebuilt for each in self.repros)

    @property
    def sort(self) -> str:
        return "rebuilt pattern" if self.rebuilt else "regression test"

    @property
    def needs(self) -> str:
        return "; or ".join(dict.fromkeys(needs_of(each.plan) for each in self.repros))

    @property
    def history(self) -> str:
        return "; ".join(f"{run.verdict} ({run.setting})" for run in self.runs) or "never run"


def load(folder: Path) -> tuple[list[Entry], list[str]]:
    """The bugs in a catalogue, and what is wrong with any file that had to be left out."""
    files, unread_files = source.read_folder(folder)
    on_record, unread_records = records.read_all(folder.glob("records/*.json"))
    by_url: dict[str, tuple[source.ReproFile, list[Repro]]] = {}
    for file in files:
        for name, plan in file.tests.items():
            if plan.bug:
                repro = Repro(f"{file.path.relative_to(folder)}::{name}", plan, plan.bug)
                by_url.setdefault(plan.bug.url, (file, []))[1].append(repro)
    entries = []
    for url, (file, repros) in by_url.items():
        symptom, _, explanation = file.docstring.partition("\n\n")
        libraries = [name for each in repros for name in each.plan.libraries]
        runs = sorted(
            _runs(url, libraries, on_record), key=lambda run: in_natural_order(run.setting)
        )
        texts = one_line(symptom, 400), one_line(explanation, 2000)
        entries.append(Entry(url, file.path.parent.name, *texts, tuple(repros), tuple(runs)))
    entries.sort(key=lambda entry: (entry.project, in_natural_order(entry.name)))
    return entries, unread_files + unread_records


def needs_of(plan: Plan) -> str:
    needs = [describe_needs(plan.gpu) if plan.gpu else "CPU"]
    if plan.rank_spec and plan.backend:
        needs.append(counted(plan.rank_spec.ranks, f"{plan.backend.replace('nccl', 'NCCL')} rank"))
    needs += [name + specifier for name, specifier in plan.versions]
    if plan.rank_spec and plan.rank_spec.sanitize:
        needs.append("compute-sanitizer")
    if plan.bug and plan.bug.hazard:
        needs.append("--repro-hazards")
    return ", ".join(needs)


def look_alikes(entries: Sequence[Entry], kind: Kind, errors: str, clues: str = "") -> list[Entry]:
    """The bugs that agree with a log in more than the kind, the best fit first.

    `clues` has other words of the log, such as those of its traceback.
    """
    names, usual = _names(f"{errors} {clues}"), _words(f"{kind} {_USUAL_WORDS}")

    def likeness(entry: Entry) -> int:
        bugs = [each.bug for each in entry.repros if kind in each.bug.expect]
        matches = [found[0] for bug in bugs if (found := re.search(bug.match or "", errors))]
        is_telling = any(_words(each) - usual for each in matches)
        shared = names & _names(f"{entry.symptom} {entry.explanation}")
        is_enough = is_telling or (matches and kind not in _TOO_COMMON_TO_LOOK_ALIKE)
        return 2 * is_telling + len(shared) if is_enough else 0

    return sorted(filter(likeness, entries), key=likeness, reverse=True)[:_MOST_LOOK_ALIKES]


def to_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "url": entry.url,
        "project": entry.project,
        "file": entry.file,
        "symptom": entry.symptom,
        "explanation": entry.explanation,
        "cause": entry.cause,
        "rebuilt": entry.rebuilt,
        "kinds": entry.kinds,
        "needs": entry.needs,
        "tests": [_repro_to_json(repro) for repro in entry.repros],
        "runs": [vars(run) for run in entry.runs],
        "never_run": not entry.runs,
    }


def _repro_to_json(repro: Repro) -> dict[str, Any]:
    plan, bug = repro.plan, repro.bug
    return {
        "id": repro.id,
        "expect": [kind.value for kind in bug.expect],
        "match": bug.match,
        "fixed_in": (bug.fixed_in or None)
        if isinstance(bug.fixed_in, bool)
        else dict(bug.fixed_in),
        "introduced_in": dict(bug.introduced_in) or None,
        "versions": dict(plan.versions),
        "repeat": bug.repeat,
        "cause": bug.cause,
        "rebuilt": bug.rebuilt,
        "hazard": bug.hazard,
        "backend": plan.backend,
        "gpus": plan.gpu.count if plan.gpu else 0,
        "needs": needs_of(plan),
    }


def _runs(url: str, libraries: Sequence[str], on_record: Sequence[Record]) -> list[Run]:
    """Records of one machine and commit add up to one run, unless they hold the same test."""
    runs: list[tuple[object, Run]] = []
    addresses = (url, without_credentials(url))  # a record is written with the second
    for record in on_record:
        verdicts = {
            test.id.partition("::")[2]: test.verdict
            for test in record.tests
            if test.url in addresses and test.verdict and test.verdict != Verdict.NOT_RUN.value
        }
        own = {name: version for name in libraries if (version := record.versions.get(name))}
        setting = (
            [record.versions.get(name) for name in VERSION_KEYS],
            own,
            record.gpu,
            record.commit,
        )
        parts = (
            run for other, run in runs if other == setting and not verdicts.keys() & run.verdicts
        )
        if earlier := next(parts, None):
            earlier.verdicts.update(verdicts)
        elif verdicts:
            runs.append(
                (setting, Run(record.versions.get("torch"), record.gpu, record.date, verdicts, own))
            )
    return [run for _, run in runs]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z_]{4,}", text.lower()))


def _names(text: str) -> set[str]:
    """Those of functions and settings, such as `pin_memory`."""
    return set(re.findall(r"[a-z]+(?:_[a-z]+)+", text))
