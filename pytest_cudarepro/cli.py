"""The `cudarepro` command. Each subcommand imports only what it needs, and triage no torch."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan.names import VERSION
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput

__all__ = ["main"]

_BAD_INPUT = 2
_INTERRUPTED = 130

_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        command = import_module(f"pytest_cudarepro._commands.{options.module}")
        status: int = command.run(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has had enough, as with `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BadInput, OSError) as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        warn(f"cudarepro {options.command}: {text}")
        return _BAD_INPUT
    except MemoryError:  # Python would exit with 1, which says that there is nothing to find
        warn(f"cudarepro {options.command}: ran out of memory")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    if argv is None:
        argv = sys.argv[1:]
    if "new" not in argv[:1] or "--" not in argv:
        return _parser().parse_args(argv)
    # argparse would take the command's first word for the URL, which may be left out.
    end = argv.index("--")
    options = _parser().parse_args(argv[:end])
    options.job = list(argv[end + 1 :])
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cudarepro", description="From a CUDA or NCCL bug report to a regression test."
    )
    parser.add_argument("--version", action="version", version=f"cudarepro {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_doctor(commands)
    _add_capture(commands)
    _add_triage(commands)
    _add_new(commands)
    _add_bisect(commands)
    _add_list(commands)
    _add_export(commands)
    return parser


def _add_command(commands: _Commands, name: str, text: str) -> argparse.ArgumentParser:
    """Add a subcommand, whose work `run` does in the module of that name in `_commands`."""
    parser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(module=name)
    return parser


def _add_catalogue_option(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--catalogue", type=Path, metavar="DIR", help=f"default: {default}")


def _add_doctor(commands: _Commands) -> None:
    doctor = _add_command(commands, "doctor", "describe this machine, and warn of known traps")
    doctor.add_argument("--json", action="store_true", help="print the inventory file")


def _add_capture(commands: _Commands) -> None:
    capture = _add_command(commands, "capture", "run a job, and record it to find its fault")
    capture.usage = "%(prog)s [-o DIR] [--ops] [--sanitize TOOLS] [--stall SECONDS] -- COMMAND..."
    capture.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="default: cudarepro-capture-DATE-TIME"
    )
    capture.add_argument("--ops", action="store_true", help="also record ops, and some values")
    capture.add_argument(
        "--sanitize", action="append", metavar="TOOLS", help="any of streams,collectives,nan"
    )
    capture.add_argument(
        "--sanitize-ignore", action="append", metavar="PATTERN", help="drop findings in these files"
    )
    capture.add_argument(
        "--stall", type=float, metavar="SECONDS", help="end the job once it is quiet for this long"
    )
    capture.add_argument("job", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job")


def _add_triage(commands: _Commands) -> None:
    triage = _add_command(commands, "triage", "find the cause in logs, stacks, dumps or a capture")
    triage.add_argument(
        "files", nargs="*", metavar="FILE", help="or a folder; default: standard input"
    )
    triage.add_argument("--json", action="store_true", help="print JSON")
    triage.add_argument("--html", type=Path, metavar="FILE", help="draw each rank's last calls")
    _add_catalogue_option(triage, "./repros and the package's own")


def _add_new(commands: _Commands) -> None:
    new = _add_command(commands, "new", "make a repro of an issue, a command or a capture")
    new.usage = "%(prog)s [OPTIONS] [URL] [--capture DIR | -- COMMAND...]"
    new.set_defaults(job=None)
    new.add_argument(
        "url", nargs="?", metavar="URL", help="with a command or a capture, any text or none"
    )
    new.add_argument(
        "--capture", action="append", type=Path, metavar="DIR", help="make a test of this capture"
    )
    new.add_argument(
        "--stall",
        type=float,
        metavar="SECONDS",
        help="a job that is quiet for this long has hung; default: 60, or as in the capture",
    )
    new.add_argument(
        "--budget", type=float, default=120, metavar="SECONDS", help="for shrinking; default: 120"
    )
    new.add_argument("--log", action="append", metavar="FILE", help="fill in markers from this")
    new.add_argument("--name", metavar="WHAT", help="the end of the file's name")
    _add_catalogue_option(new, "./repros")


def _add_bisect(commands: _Commands) -> None:
    bisect = _add_command(commands, "bisect", "find the variables or release that flip a test")
    bisect.add_argument("nodeid", metavar="NODEID")
    over = bisect.add_mutually_exclusive_group(required=True)
    over.add_argument(
        "--env", type=Path, metavar="FILE", help="a script, env's output, .env or a capture"
    )
    over.add_argument("--package", metavar="NAME", help="search this package's releases")
    bisect.add_argument("--from", dest="first", metavar="VERSION", help="the earlier end")
    bisect.add_argument("--to", dest="last", metavar="VERSION", help="the later end")
    bisect.add_argument(
        "--installer", choices=("pip", "uv"), help="default: the one that installed the package"
    )
    bisect.add_argument("--repeat", type=int, metavar="N", help="runs for each trial")
    bisect.add_argument("--json", action="store_true", help="print JSON")


def _add_list(commands: _Commands) -> None:
    listing = _add_command(commands, "list", "show the catalogue, with the verdicts on record")
    listing.set_defaults(module="listing")
    listing.add_argument("--project", help="only this project, such as pytorch")
    kinds = sorted(kind.value for kind in Kind)
    listing.add_argument("--kind", choices=kinds, metavar="KIND", help="only this kind of failure")
    listing.add_argument("--runs-here", action="store_true", help="only what can run here")
    form = listing.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one entry for each bug")
    form.add_argument("--markdown", action="store_true", help="print the manual's page")
    form.add_argument("--html", type=Path, metavar="FILE", help="write a page of the verdicts")
    _add_catalogue_option(listing, "./repros if it exists, else the package's own")


def _add_export(commands: _Commands) -> None:
    export = _add_command(commands, "export", "write a test as a script for upstream")
    export.add_argument("nodeid", metavar="NODEID")
    export.add_argument("-o", "--output", required=True, type=Path, metavar="FILE")
