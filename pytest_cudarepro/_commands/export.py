"""`cudarepro export`: write one test as a script that needs only torch."""

from __future__ import annotations

from argparse import Namespace

from pytest_cudarepro._export.exporting import export


def run(options: Namespace) -> int:
    export(options.nodeid, options.output)
    return 0
