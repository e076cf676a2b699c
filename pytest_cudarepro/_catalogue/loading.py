"""Finding the catalogue that a command is to use, and warning of what it cannot read."""

from __future__ import annotations

from pathlib import Path

from pytest_cudarepro._catalogue import listing, source
from pytest_cudarepro._catalogue.listing import Entry
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput


def folders(catalogue: Path | None) -> list[Path]:
    return [catalogue] if catalogue else source.default_folders()


def read_catalogue(folder: Path) -> list[Entry]:
    if not folder.is_dir():
        raise BadInput(f"the catalogue {folder} is not a folder")
    entries, problems = listing.load(folder)
    for problem in problems:
        warn(f"warning: {problem}")
    return entries
