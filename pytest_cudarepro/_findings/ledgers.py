"""Reading the ledgers of some folders while their processes write them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pytest_cudarepro._findings.members import Member
from pytest_cudarepro._findings.records import Fault, Record, Writer
from pytest_cudarepro._inprocess import names, ring
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._inprocess.sanitizers.asked import LEDGER, LEDGER_BYTES
from pytest_cudarepro._util.unpatched import os

_DECODER = msgspec.json.Decoder(Record)


@dataclass
class _Ledger:
    path: Path
    writer: Writer
    position: int = 0
    is_read_to_its_end: bool = False


class Ledgers:
    """Each call of `news` gives the records that have come since the last."""

    def __init__(self, folders: Sequence[Path]) -> None:
        """They are those of hosts, or of a test's processes."""
        self.folders = list(folders)
        self.lost_bytes = 0
        """Those that were overwritten before they were read, or are damaged."""
        self._ledgers: dict[str, _Ledger] = {}

    @property
    def names(self) -> list[str]:
        return list(self._ledgers)

    def news(self) -> list[Member[Record]]:
        for path in paths_in(self.folders):
            if path.stem not in self._ledgers:
                self._ledgers[path.stem] = _Ledger(path, Writer(path.stem))
        news = []
        for ledger in self._ledgers.values():
            if not ledger.is_read_to_its_end:
                ledger.is_read_to_its_end = names.has_died(ledger.writer.name)
                news += self.decoded(ledger.writer, self._read_on(ledger))
        return news

    def decoded(self, writer: Writer, texts: Iterable[bytes]) -> list[Member[Record]]:
        members = []
        for text in texts:
            try:
                members.append(Member(writer, _DECODER.decode(text)))
            except (msgspec.DecodeError, RecursionError, UnicodeError):
                self.lost_bytes += len(text)
        return members

    def finished(self) -> list[str]:
        """The names of the processes that have died, and of whose ledgers all has been read."""
        return [name for name, ledger in self._ledgers.items() if ledger.is_read_to_its_end]

    def remove(self, name: str) -> None:
        self._ledgers.pop(name).path.unlink(missing_ok=True)

    def _read_on(self, ledger: _Ledger) -> list[bytes]:
        with suppress(FileNotFoundError), ledger.path.open("rb") as file:
            entries, lost_bytes = ring.read_on(file.fileno(), LEDGER_BYTES, ledger.position)
            self.lost_bytes += lost_bytes
            if entries:
                ledger.position = entries[-1].end
            return [entry.text for entry in entries]
        return []


def paths_in(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        with suppress(OSError), os.scandir(folder / names.SANITIZERS) as entries:
            files = [entry for entry in entries if entry.name.endswith(LEDGER) and entry.is_file()]
            yield from sorted(Path(file.path) for file in files)


def for_another_host(folder: Path) -> str:
    """All records of the folder's ledgers as text, which `from_another_host` reads."""
    records = {}
    for path in paths_in([folder]):
        entries, _ = ring.read(path.read_bytes(), LEDGER_BYTES)
        records[path.stem] = [entry.text.decode(errors="replace") for entry in entries]
    if asked.has_a_fault(folder):
        fault = Fault("the warning in the output of another host has the reason")
        records["fault"] = [msgspec.json.encode(fault).decode()]
    return msgspec.json.encode(records).decode()


def from_another_host(text: str) -> Iterator[tuple[Writer, list[bytes]]]:
    for name, records in msgspec.json.decode(text, type=dict[str, list[str]]).items():
        yield Writer(name), [record.encode() for record in records]
