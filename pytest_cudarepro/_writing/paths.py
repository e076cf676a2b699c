"""Where in a catalogue a new repro is written. No file is ever overwritten."""

from __future__ import annotations

from pathlib import Path

from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._writing.addresses import Address


def free_path(folder: Path, address: Address | None, what: str) -> Path:
    """The path for a new repro in the catalogue `folder`. `what` is a slug for its symptom."""
    if address is None:
        path = folder / "local" / f"test_{what}.py"
        if path.exists():
            raise BadInput(f"{path} already exists; give another --name")
        return path
    # An issue has one file, whatever the rest of its name is.
    project_folder = folder / address.project
    existing = sorted(project_folder.glob(f"test_{address.number}_*.py"))
    if existing:
        raise BadInput(f"{existing[0]} already exists; add the test there")
    return project_folder / f"test_{address.number}_{what}.py"


def create(path: Path, text: str) -> None:
    """Write a file that does not exist yet, and make its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
