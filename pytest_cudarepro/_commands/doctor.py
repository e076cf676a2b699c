"""`cudarepro doctor`: describe this machine for a bug report, with the known traps it has."""

from __future__ import annotations

import os
from argparse import Namespace
from dataclasses import asdict

from pytest_cudarepro._hardware.description import describe
from pytest_cudarepro._hardware.inventory import to_json
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.traps import free_shared_memory, traps
from pytest_cudarepro._util.console import print_json, print_lines


def run(options: Namespace) -> int:
    machine = Machine(os.environ)
    if not options.json:
        print_lines(describe(machine))
        return 0
    document = to_json(machine.inventory)
    document["versions"] = machine.public_versions()
    document["warnings"] = [asdict(trap) for trap in traps(machine, free_shared_memory())]
    print_json(document)
    return 0
