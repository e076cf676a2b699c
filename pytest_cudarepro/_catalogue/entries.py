"""What the catalogue knows of one bug: its repros, and the verdicts on record."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_cudarepro._catalogue.runs import RecordedRun
from pytest_cudarepro._diagnosis.verdicts import short_name
from pytest_cudarepro._hardware.requirements import describe_needs
from pytest_cudarepro._plan.markers import Bug
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.text import counted


@dataclass(frozen=True, kw_only=True)
class Repro:
    """One test that has a `repro` marker."""

    id: str
    """Its node id within the catalogue's folder."""
    plan: Plan
    bug: Bug


@dataclass(frozen=True, kw_only=True)
class CatalogueEntry:
    """One bug, with all the repros that name its address."""

    url: str
    project: str
    symptom: str
    explanation: str
    repros: tuple[Repro, ...]
    runs: tuple[RecordedRun, ...]

    @property
    def name(self) -> str:
        return short_name(self.url)

    @property
    def file(self) -> str:
        return self.repros[0].id.partition("::")[0]

    @property
    def kinds(self) -> list[str]:
        kinds: list[str] = []
        for repro in self.repros:
            kinds += [kind.value for kind in repro.bug.expect]
        return list(dict.fromkeys(kinds))

    @property
    def cause(self) -> str:
        """The least certain of its repros' labels."""
        labels = {repro.bug.cause for repro in self.repros}
        if "hypothesis" in labels:
            return "hypothesis"
        if "induced" in labels:
            return "induced"
        return "confirmed"

    @property
    def rebuilt(self) -> bool:
        return all(repro.bug.rebuilt for repro in self.repros)

    @property
    def sort(self) -> str:
        if self.rebuilt:
            return "rebuilt pattern"
        return "regression test"

    @property
    def needs(self) -> str:
        alternatives = dict.fromkeys(needs_of(repro.plan) for repro in self.repros)
        return "; or ".join(alternatives)

    @property
    def history(self) -> str:
        if not self.runs:
            return "never run"
        return "; ".join(f"{run.verdict} ({run.setting})" for run in self.runs)


def needs_of(plan: Plan) -> str:
    """All that a test needs in order to run, in words."""
    needs = []
    if plan.gpu:
        needs.append(describe_needs(plan.gpu))
    else:
        needs.append("CPU")
    if plan.rank_spec and plan.backend:
        backend = plan.backend.replace("nccl", "NCCL")
        needs.append(counted(plan.rank_spec.ranks, f"{backend} rank"))
    for name, specifier in plan.versions:
        needs.append(name + specifier)
    if plan.rank_spec and plan.rank_spec.sanitize:
        needs.append("compute-sanitizer")
    if plan.bug and plan.bug.hazard:
        needs.append("--repro-hazards")
    return ", ".join(needs)
