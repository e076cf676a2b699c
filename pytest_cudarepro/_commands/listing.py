"""`cudarepro list`: show the catalogue, with the verdicts on record."""

from __future__ import annotations

import os
from argparse import Namespace

from pytest_cudarepro._catalogue import json_form, matrix, page
from pytest_cudarepro._catalogue.entries import CatalogueEntry
from pytest_cudarepro._catalogue.loading import folders, read_catalogue
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.requirements import shortfalls
from pytest_cudarepro._util.console import print_json, print_lines
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.pages import PAGE


def run(options: Namespace) -> int:
    entries = read_catalogue(folders(options.catalogue)[0])
    if options.project:
        entries = _of_project(entries, options.project)
    if options.kind:
        entries = [entry for entry in entries if options.kind in entry.kinds]
    if options.runs_here:
        machine = Machine(os.environ)
        entries = [entry for entry in entries if _runs_on(machine, entry)]

    if options.html:
        PAGE.write(options.html, matrix.as_html(entries))
    elif options.json:
        print_json([json_form.to_json(entry) for entry in entries])
    elif options.markdown:
        print_lines(page.as_markdown(entries))
    else:
        print_lines(page.as_text(entries))
    return 0


def _of_project(entries: list[CatalogueEntry], given: str) -> list[CatalogueEntry]:
    projects = sorted({entry.project for entry in entries})
    wanted = given.lower().replace("-", "_")
    if wanted not in projects:
        raise BadInput(f"--project={given}: expected one of {', '.join(projects)}")
    return [entry for entry in entries if entry.project == wanted]


def _runs_on(machine: Machine, entry: CatalogueEntry) -> bool:
    """Whether the machine lacks nothing for at least one of the bug's repros."""
    return any(not shortfalls(repro.plan, machine, machine.visible) for repro in entry.repros)
