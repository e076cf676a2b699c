"""What a search needs of pip or uv."""

from __future__ import annotations

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from packaging.version import Version


class CannotInstall(Exception):
    """A release cannot be had.

    The message has none of the installer's words, which can hold the index's password.
    """


class Installer(Protocol):
    """pip or uv, run with the user's own settings. None is translated from one to the other."""

    name: str

    @property
    def settings(self) -> str:
        """All that may change what it fetches."""

    @property
    def has_index_settings(self) -> bool:
        """Whether it has been told to look anywhere but on the public index."""

    def releases(self, package: str, low: Version, high: Version) -> set[Version]:
        """At least the releases between the two, even those yanked or for another Python."""

    def plan(self, requirements: Sequence[str]) -> dict[str, str] | None:
        """The versions that this environment lacks for them. None if they cannot be met."""

    def install(self, pins: Sequence[str], folder: Path) -> bool:
        """Put these releases into the folder without their dependencies, and say if it worked."""


def run_installer(
    command: Sequence[str], environ: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
