"""The folder in which the sanitizers are asked for, and leave their ledgers.

It lies within the folder of a capture or a test. So each process that is watched finds it, with no
further variable to inherit. This file does not import torch.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path

from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util.unpatched import os

LEDGER = ".ledger"
LEDGER_BYTES = 4 << 20
_ASKED = "asked.json"
_AT_WORK, _STOPPED = "at-work", "stopped"
"""The first fault renames the one to the other, which works on a full disk too."""


def ask(folder: Path, asked: OwnTools) -> None:
    """Have these tools run in each process that records in `folder`."""
    own = folder / names.SANITIZERS
    own.mkdir(0o700)
    (own / _AT_WORK).touch(0o600)
    (own / _ASKED).touch(0o600)
    (own / _ASKED).write_text(json.dumps(asdict(asked)))


def is_asked(folder: Path) -> bool:
    return os.access(folder / names.SANITIZERS, os.F_OK)


def read(folder: Path) -> OwnTools:
    fields = json.loads((folder / names.SANITIZERS / _ASKED).read_bytes())
    return OwnTools(tools=tuple(fields["tools"]), ignore=tuple(fields["ignore"]))


def note_fault(folder: Path, reason: str) -> None:
    """Say that silence now proves nothing. Of all the host's processes, only the first warns."""
    own = folder / names.SANITIZERS
    try:
        os.rename(own / _AT_WORK, own / _STOPPED)
    except OSError:
        return
    names.warn(f"the sanitizers have stopped in one process, and it goes on unchecked ({reason})")


def has_a_fault(folder: Path) -> bool:
    return not (folder / names.SANITIZERS / _AT_WORK).exists()
