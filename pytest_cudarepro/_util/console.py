"""Printing what a subcommand has to say, as plain text that any terminal can show."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterable

from pytest_cudarepro._util.text import printable


def print_lines(lines: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    for line in lines:
        print(printable(line))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def warn(line: str) -> None:
    print(" ".join(printable(line).splitlines()), file=sys.stderr)
