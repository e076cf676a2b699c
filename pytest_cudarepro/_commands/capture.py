"""`cudarepro capture`: run a job with the watcher in it, and name the cause if it fails."""

from __future__ import annotations

import math
from argparse import Namespace

from pytest_cudarepro._capture.run.job import capture_job
from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._plan import tools
from pytest_cudarepro._util.errors import BadInput


def run(options: Namespace) -> int:
    command = options.job
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise BadInput("give the job's command after --, as in: capture -- torchrun train.py")
    if options.stall is not None and not 0 < options.stall < math.inf:
        raise BadInput(f"--stall {options.stall:g}: expected a positive number of seconds")
    own_tools = _own_tools(options.sanitize, options.sanitize_ignore or [])
    return capture_job(
        command, output=options.output, ops=options.ops, stall=options.stall, own_tools=own_tools
    )


def _own_tools(given: list[str] | None, ignore: list[str]) -> OwnTools | None:
    if given is None:
        if ignore:
            raise BadInput("--sanitize-ignore needs --sanitize")
        return None
    try:
        chosen = tools.read(given)
    except BadInput as expected:
        raise BadInput(f"--sanitize {','.join(given)}: expected {expected}") from None
    if foreign := chosen.of_compute_sanitizer:
        raise BadInput(
            f"--sanitize {foreign}: compute-sanitizer must start the job itself, so write"
            f" capture -- compute-sanitizer --tool {foreign} --target-processes all COMMAND"
        )
    return OwnTools(tools=chosen.own, ignore=tuple(ignore))
