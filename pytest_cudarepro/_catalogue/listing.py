"""The catalogue as one entry for each bug, with the verdicts on record."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_cudarepro._catalogue import records, source
from pytest_cudarepro._catalogue.records import Record
from pytest_cudarepro._catalogue.verdicts import Verdict, short_name
from pytest_cudarepro._hardware.requirements import describe_needs
from pytest_cudarepro._hardware.versions import release
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._markers import Bug
from pytest_cudarepro._plan import Plan
from pytest_cudarepro._text import counted, one_line

_TOO_COMMON_TO_LOOK_ALIKE = (Kind.CRASH, Kind.EXCEPTION, Kind.HANG, Kind.WRONG_RESULT)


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

    @property
    def machine(self) -> str:
        return f"torch {release(self.torch) or 'unknown'}, {self.gpu or 'CPU'}"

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
    def needs(self) -> str:
        return "; or ".join(dict.fromkeys(needs_of(each.plan) for each in self.repros))

    @property
    def history(self) -> str:
        return "; ".join(f"{run.verdict} ({run.machine})" for run in self.runs) or "never run"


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
        runs = sorted(_runs(url, on_record), key=lambda run: _natural(run.machine))
        texts = one_line(symptom, 400), one_line(explanation, 2000)
        entries.append(Entry(url, file.path.parent.name, *texts, tuple(repros), tuple(runs)))
    entries.sort(key=lambda entry: (entry.project, _natural(entry.name)))
    return entries, unread_files + unread_records


def needs_of(plan: Plan) -> str:
    needs = [describe_needs(plan.gpu) if plan.gpu else "CPU"]
    if plan.launch and plan.backend:
        needs.append(counted(plan.launch.ranks, f"{plan.backend.replace('nccl', 'NCCL')} rank"))
    needs += [name + specifier for name, specifier in plan.versions]
    if plan.launch and plan.launch.sanitize:
        needs.append("compute-sanitizer")
    if plan.bug and plan.bug.hazard:
        needs.append("--repro-hazards")
    return ", ".join(needs)


def look_alikes(entries: Sequence[Entry], kind: Kind, text: str, limit: int = 3) -> list[Entry]:
    """The bugs that fail with this kind, the best fit to the log's errors first."""

    def fits(bug: Bug) -> bool:
        if bug.match is None:
            return kind in bug.expect and kind not in _TOO_COMMON_TO_LOOK_ALIKE
        return kind in bug.expect and bool(re.search(bug.match, text))

    def likeness(entry: Entry) -> tuple[bool, int]:
        matched = any(each.bug.match and fits(each.bug) for each in entry.repros)
        return matched, len(_words(entry.symptom) & _words(text))

    alike = [entry for entry in entries if any(fits(each.bug) for each in entry.repros)]
    return sorted(alike, key=likeness, reverse=True)[:limit]


def to_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "url": entry.url,
        "project": entry.project,
        "file": entry.file,
        "symptom": entry.symptom,
        "explanation": entry.explanation,
        "cause": entry.cause,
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
        "cause": bug.cause,
        "hazard": bug.hazard,
        "backend": plan.backend,
        "gpus": plan.gpu.count if plan.gpu else 0,
        "needs": needs_of(plan),
    }


def _runs(url: str, on_record: Sequence[Record]) -> Iterator[Run]:
    for record in on_record:
        verdicts = {
            test.id.partition("::")[2]: test.verdict
            for test in record.tests
            if test.url == url and test.verdict and test.verdict != Verdict.NOT_RUN.value
        }
        if verdicts:
            yield Run(record.versions.get("torch"), record.gpu, record.date, verdicts)


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z_]{4,}", text.lower()))
