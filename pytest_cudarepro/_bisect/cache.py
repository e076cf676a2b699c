"""The folder in which `bisect` keeps releases, unfinished searches and pytest's output."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME")
    if home:
        return Path(home, "pytest-cudarepro")
    return Path.home() / ".cache" / "pytest-cudarepro"


def digest(*parts: object) -> str:
    """A short name that stands for these values, and does not give them away."""
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]
