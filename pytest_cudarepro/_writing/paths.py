"""Where in a catalogue a new repro is written. No file is ever overwritten."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._writing.addresses import Address, github_address, slug


@dataclass(frozen=True, kw_only=True)
class Destination:
    """What the user has said of a job's repro. Its `url` may be any text, and both may be empty.

    The methods take `what`, a slug for the failure, which stands in for whatever is left out.
    """

    catalogue: Path
    url: str
    name: str

    def path(self, what: str) -> Path:
        return free_path(self.catalogue, github_address(self.url), slug(self.name) or what)

    def label(self, what: str) -> str:
        """The first argument of its `repro` marker."""
        if address := github_address(self.url):
            return address.url
        return without_credentials(self.url.strip()) or slug(self.name) or what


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
