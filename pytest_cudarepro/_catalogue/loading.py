"""Finding a catalogue's folder, and loading its repros and records as one entry for each bug."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._catalogue import records, source
from pytest_cudarepro._catalogue.entries import CatalogueEntry, Repro
from pytest_cudarepro._catalogue.records import RunRecord
from pytest_cudarepro._catalogue.runs import runs_of
from pytest_cudarepro._catalogue.source import ParsedFile
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import in_natural_order, one_line


def folders(catalogue: Path | None) -> list[Path]:
    """The catalogue that the user has named, or else `./repros` and the package's own."""
    if catalogue:
        return [catalogue]
    package = Path(__file__).parents[1]
    packaged = package / "repros"
    if not packaged.is_dir():
        packaged = package.parent / "repros"  # In a checkout it lies beside the package.
    distinct = {}
    for folder in (Path("repros"), packaged):
        if folder.is_dir():
            distinct[folder.resolve()] = folder
    if not distinct:
        return [Path("repros")]
    return list(distinct.values())


def read_catalogue(folder: Path) -> list[CatalogueEntry]:
    """The bugs in a catalogue, after a warning for each file that had to be left out."""
    if not folder.is_dir():
        raise BadInput(f"the catalogue {folder} is not a folder")
    entries, problems = load(folder)
    for problem in problems:
        warn(f"warning: {problem}")
    return entries


def load(folder: Path) -> tuple[list[CatalogueEntry], list[str]]:
    """The bugs in a catalogue, and what is wrong with any file that had to be left out."""
    files, unread_files = source.read_folder(folder)
    run_records, unread_records = records.read_all(folder.glob("records/*.json"))

    first_file_of: dict[str, ParsedFile] = {}
    repros_of: dict[str, list[Repro]] = {}
    for file in files:
        for name, plan in file.tests.items():
            if plan.bug is None:
                continue
            repro = Repro(id=f"{file.path.relative_to(folder)}::{name}", plan=plan, bug=plan.bug)
            first_file_of.setdefault(plan.bug.url, file)
            repros_of.setdefault(plan.bug.url, []).append(repro)

    entries = []
    for url, repros in repros_of.items():
        entries.append(_entry(url, first_file_of[url], repros, run_records))
    entries.sort(key=lambda entry: (entry.project, in_natural_order(entry.name)))
    return entries, unread_files + unread_records


def _entry(
    url: str, file: ParsedFile, repros: Sequence[Repro], run_records: Sequence[RunRecord]
) -> CatalogueEntry:
    symptom, _, explanation = file.docstring.partition("\n\n")
    kinds = {kind.value for repro in repros for kind in repro.bug.expect}
    libraries = []
    for repro in repros:
        libraries += repro.plan.libraries
    return CatalogueEntry(
        url=url,
        project=file.path.parent.name,
        symptom=one_line(symptom, 400),
        explanation=one_line(explanation, 2000),
        repros=tuple(repros),
        runs=tuple(runs_of(url, kinds, libraries, run_records)),
    )
