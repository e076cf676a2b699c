"""`cudarepro list`: show the catalogue, with the verdicts on record."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from pytest_cudarepro._catalogue import listing, matrix, page, source
from pytest_cudarepro._catalogue.listing import Entry
from pytest_cudarepro._commands.console import print_json, print_lines, warn
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.requirements import shortfalls
from pytest_cudarepro._util import html
from pytest_cudarepro._util.errors import BadInput


def run(options: Namespace) -> int:
    entries = read_catalogue(folders(options)[0])
    if options.project:
        projects = sorted({entry.project for entry in entries})
        wanted = options.project.lower().replace("-", "_")
        if wanted not in projects:
            raise BadInput(f"--project={options.project}: expected one of {', '.join(projects)}")
        entries = [entry for entry in entries if entry.project == wanted]
    if options.kind:
        entries = [entry for entry in entries if options.kind in entry.kinds]
    if options.runs_here:
        entries = _running_here(entries)
    if options.html:
        html.PAGE.write(options.html, matrix.as_html(entries))
    elif options.json:
        print_json([listing.to_json(entry) for entry in entries])
    else:
        print_lines(page.as_markdown(entries) if options.markdown else page.as_text(entries))
    return 0


def folders(options: Namespace) -> list[Path]:
    return [options.catalogue] if options.catalogue else source.default_folders()


def read_catalogue(folder: Path) -> list[Entry]:
    if not folder.is_dir():
        raise BadInput(f"the catalogue {folder} is not a folder")
    entries, problems = listing.load(folder)
    for problem in problems:
        warn(f"warning: {problem}")
    return entries


def _running_here(entries: list[Entry]) -> list[Entry]:
    machine = Machine(os.environ)
    return [
        entry
        for entry in entries
        if not all(shortfalls(repro.plan, machine, machine.visible) for repro in entry.repros)
    ]
