"""The `cudarepro` command. Each subcommand imports only what it needs, and triage no torch."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._text import printable

if TYPE_CHECKING:
    from pytest_cudarepro._catalogue.listing import Entry
    from pytest_cudarepro._diagnosis.log_errors import Errors

__all__ = ["main"]

_NO_ERROR_FOUND, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # as with `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BadInput, OSError) as error:
        text = str(error)
        if isinstance(error, OSError) and error.filename:
            text = f"{error.filename}: {error.strerror}"
        _warn(f"cudarepro {options.command}: {text}")
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cudarepro", description="From a CUDA or NCCL bug report to a regression test."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(run=run)
        return subparser

    doctor = command("doctor", _doctor, "describe this machine, and warn of known traps")
    doctor.add_argument("--json", action="store_true", help="print the inventory file")

    triage = command("triage", _triage, "find the cause in a log or a pasted issue")
    triage.add_argument("files", nargs="*", metavar="FILE", help="default: standard input")
    triage.add_argument("--json", action="store_true", help="print JSON")

    new = command("new", _new, "start a repro for an issue or pull request")
    new.add_argument("url", metavar="URL")
    new.add_argument("--log", action="append", metavar="FILE", help="fill in markers from this")
    new.add_argument("--name", metavar="WHAT", help="the end of the file's name")

    listing = command("list", _list, "show the catalogue, with the verdicts on record")
    listing.add_argument("--project", help="only this project, such as pytorch")
    kinds = [kind.value for kind in Kind]
    listing.add_argument("--kind", choices=kinds, metavar="KIND", help="only this kind of failure")
    listing.add_argument("--runs-here", action="store_true", help="only what can run here")
    form = listing.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one entry for each bug")
    form.add_argument("--markdown", action="store_true", help="print the manual's page")

    export = command("export", _export, "write a test as a script that needs only torch")
    export.add_argument("nodeid", metavar="NODEID")
    export.add_argument("-o", "--output", required=True, type=Path, metavar="FILE")

    for each, default in (
        (triage, "./repros and the package's own"),
        (new, "./repros"),
        (listing, "./repros if it exists, else the package's own"),
    ):
        each.add_argument("--catalogue", type=Path, metavar="DIR", help=f"default: {default}")
    return parser


def _doctor(options: argparse.Namespace) -> int:
    from pytest_cudarepro._diagnosis import sanitizer
    from pytest_cudarepro._hardware import doctor, inventory
    from pytest_cudarepro._hardware.machine import Machine
    from pytest_cudarepro._privacy import without_names

    machine = Machine(os.environ)
    if options.json:
        traps = [vars(trap) for trap in doctor.traps(machine, doctor.free_shared_memory())]
        extras = {"versions": doctor.public_versions(machine), "warnings": traps}
        _print_json(inventory.to_json(machine.inventory) | extras)
    else:
        program = sanitizer.find(os.environ)
        found = without_names(str(program)) if program else sanitizer.NONE_FOUND
        _print(doctor.describe(machine, found))
    return 0


def _triage(options: argparse.Namespace) -> int:
    from pytest_cudarepro._diagnosis import triage_report
    from pytest_cudarepro._diagnosis.triage import triage

    errors = _read_logs(options.files or ["-"])
    found = triage(errors)
    report: dict[str, Any] = triage_report.to_json(found, errors) | {"look_alikes": []}
    if found:
        from pytest_cudarepro._catalogue import listing

        text = "\n".join(f"{event.signal} {event.text}" for event in errors.events.values())
        known = {e.url: e for folder in reversed(_folders(options)) for e in _catalogue(folder)}
        report["look_alikes"] = [
            {"name": each.name, "url": each.url, "file": each.file, "symptom": each.symptom}
            for each in listing.look_alikes(list(known.values()), found.kind, text)
        ]
    if options.json:
        _print_json(report)
    else:
        _print(triage_report.as_text(report, name_files=len(options.files) > 1))
    return 0 if found else _NO_ERROR_FOUND


def _new(options: argparse.Namespace) -> int:
    from pytest_cudarepro._catalogue import scaffold
    from pytest_cudarepro._diagnosis.triage import triage

    address = scaffold.parse_url(options.url)
    errors = _read_logs(options.log or [])
    found = triage(errors, any_exception=True)
    if options.log and not found:
        _warn("found no error in the log, so the scaffold expects a wrong result")
    path = scaffold.write(options.catalogue or Path("repros"), address, options.name, found, errors)
    _print([str(path)])
    return 0


def _list(options: argparse.Namespace) -> int:
    from pytest_cudarepro._catalogue import listing, page

    entries = _catalogue(_folders(options)[0])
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
    if options.json:
        _print_json([listing.to_json(entry) for entry in entries])
    else:
        _print(page.as_markdown(entries) if options.markdown else page.as_text(entries))
    return 0


def _export(options: argparse.Namespace) -> int:
    from pytest_cudarepro._catalogue import export
    from pytest_cudarepro._wiring.export_probe import examine

    output: Path = options.output
    earlier = output.read_bytes() if output.is_file() else b""
    if earlier and export.SIGNATURE.encode() not in earlier:
        raise BadInput(f"{output} exists and is not an exported script; choose another file")
    try:
        script = export.script(examine(options.nodeid))
    except BadInput as error:
        raise BadInput(f"cannot export {options.nodeid}: {error}") from None
    output.write_text(script, encoding="utf-8")
    return 0


def _read_logs(names: Sequence[str]) -> Errors:
    from pytest_cudarepro._diagnosis.log_errors import Errors
    from pytest_cudarepro._diagnosis.log_scan import Log

    errors, empty = Errors(), []
    for name in names:
        label = "standard input" if name == "-" else name
        opened: Any = nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb")  # noqa: SIM115
        try:
            with opened as stream:
                log = Log(stream)
                errors.add(log, label)
        except BadInput as error:
            raise BadInput(f"{label} {error}") from None
        empty += [] if log.head.strip() else [label]
    # One empty file among several is just a silent rank.
    if names and len(empty) == len(names):
        raise BadInput(f"{empty[0]} is empty")
    return errors


def _folders(options: argparse.Namespace) -> list[Path]:
    from pytest_cudarepro._catalogue import source

    return [options.catalogue] if options.catalogue else source.default_folders()


def _catalogue(folder: Path) -> list[Entry]:
    from pytest_cudarepro._catalogue import listing

    if not folder.is_dir():
        raise BadInput(f"the catalogue {folder} is not a folder")
    entries, problems = listing.load(folder)
    for problem in problems:
        _warn(f"warning: {problem}")
    return entries


def _running_here(entries: list[Entry]) -> list[Entry]:
    from pytest_cudarepro._hardware.machine import Machine
    from pytest_cudarepro._wiring.shortfalls import shortfalls

    machine = Machine(os.environ)
    return [
        entry
        for entry in entries
        if not all(shortfalls(repro.plan, machine, machine.visible) for repro in entry.repros)
    ]


def _print(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "replace").decode(encoding))


def _print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def _warn(line: str) -> None:
    print(" ".join(printable(line).splitlines()), file=sys.stderr)
