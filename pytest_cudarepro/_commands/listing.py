"""`cudarepro list`: show the catalogue, with the verdicts on record."""

from __future__ import annotations

import os
from argparse import Namespace

from pytest_cudarepro._catalogue import listing, matrix, page
from pytest_cudarepro._catalogue.listing import Entry
from pytest_cudarepro._catalogue.loading import folders, read_catalogue
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.requirements import shortfalls
from pytest_cudarepro._util.console import print_json, print_lines
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.pages import PAGE


def run(options: Namespace) -> int:
    entries = read_catalogue(folders(options.catalogue)[0])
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
        PAGE.write(options.html, matrix.as_html(entries))
    elif options.json:
        print_json([listing.to_json(entry) for entry in entries])
    else:
        print_lines(page.as_markdown(entries) if options.markdown else page.as_text(entries))
    return 0


def _running_here(entries: list[Entry]) -> list[Entry]:
    machine = Machine(os.environ)
    return [
        entry
        for entry in entries
        if not all(shortfalls(repro.plan, machine, machine.visible) for repro in entry.repros)
    ]
