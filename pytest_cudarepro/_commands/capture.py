"""`cudarepro capture`: run a job with the watcher in it, and name the cause if it fails."""

from __future__ import annotations

import math
from argparse import Namespace

from pytest_cudarepro._capture.run.job import capture_job
from pytest_cudarepro._util.errors import BadInput


def run(options: Namespace) -> int:
    command = options.job
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise BadInput("give the job's command after --, as in: capture -- torchrun train.py")
    if options.stall is not None and not 0 < options.stall < math.inf:
        raise BadInput(f"--stall {options.stall:g}: expected a positive number of seconds")
    return capture_job(command, output=options.output, ops=options.ops, stall=options.stall)
