"""`cudarepro doctor`: describe this machine for a bug report, with the known traps it has."""

from __future__ import annotations

import os
from argparse import Namespace

from pytest_cudarepro._hardware.description import describe
from pytest_cudarepro._hardware.inventory import to_json
from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._hardware.traps import free_shared_memory, traps
from pytest_cudarepro._util.console import print_json, print_lines


def run(options: Namespace) -> int:
    machine = Machine(os.environ)
    if options.json:
        warnings = [vars(trap) for trap in traps(machine, free_shared_memory())]
        extras = {"versions": machine.public_versions(), "warnings": warnings}
        print_json(to_json(machine.inventory) | extras)
    else:
        print_lines(describe(machine))
    return 0
