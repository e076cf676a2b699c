"""The catalogue as `cudarepro list --json` prints it."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from pytest_cudarepro._catalogue.entries import CatalogueEntry, Repro, needs_of
from pytest_cudarepro._plan.markers import Bug


def to_json(entry: CatalogueEntry) -> dict[str, Any]:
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
        "runs": [asdict(run) for run in entry.runs],
        "never_run": not entry.runs,
    }


def _repro_to_json(repro: Repro) -> dict[str, Any]:
    plan, bug = repro.plan, repro.bug
    gpus = 0
    if plan.gpu:
        gpus = plan.gpu.count
    introduced_in = None
    if bug.introduced_in:
        introduced_in = dict(bug.introduced_in)
    return {
        "id": repro.id,
        "expect": [kind.value for kind in bug.expect],
        "match": bug.match,
        "fixed_in": _fixed_in(bug),
        "introduced_in": introduced_in,
        "versions": dict(plan.versions),
        "repeat": bug.repeat,
        "cause": bug.cause,
        "rebuilt": bug.rebuilt,
        "hazard": bug.hazard,
        "backend": plan.backend,
        "gpus": gpus,
        "needs": needs_of(plan),
    }


def _fixed_in(bug: Bug) -> bool | dict[str, str] | None:
    if bug.fixed_in is False:
        return None
    if bug.fixed_in is True:
        return True
    return dict(bug.fixed_in)
