"""Starting the sanitizers that a folder asks for, and ending them all at a fault."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._facts.sanitizers import COLLECTIVES, NAN, STREAMS
from pytest_cudarepro._inprocess import describing
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._inprocess.sanitizers.channels import Channels
from pytest_cudarepro._inprocess.sanitizers.collectives.replicas import Replicas
from pytest_cudarepro._inprocess.sanitizers.collectives.results import Results
from pytest_cudarepro._inprocess.sanitizers.flights import Flights
from pytest_cudarepro._inprocess.sanitizers.kernels import Kernels
from pytest_cudarepro._inprocess.sanitizers.ledger import Ledger
from pytest_cudarepro._inprocess.sanitizers.nan.listener import NotFinite
from pytest_cudarepro._inprocess.sanitizers.streams.listener import Streams
from pytest_cudarepro._inprocess.sanitizers.tool import Part, Surroundings, Tool
from pytest_cudarepro._inprocess.watcher import Watcher
from pytest_cudarepro._util.exceptions import message_of

_LONGEST_ERROR = 300


class Sanitizers(Part):
    """All the sanitizers of one process, from `start` until a fault or the folder's end.

    One tool's wait or fault bears on another's verdict, so they only ever stop together.
    """

    def __init__(self, watcher: Watcher, folder: Path, who: Callable[[], Record]) -> None:
        """`who` gives the fields of the record that says which process this is."""
        self._folder = folder
        self._asked = asked.read(folder)
        ledger = Ledger(folder, lambda: who() | self._channels.seat, self.stop)
        self._surroundings = Surroundings(
            watcher=watcher, ledger=ledger, ignore=self._asked.ignore, on_fault=self._stop_for
        )
        super().__init__(self._surroundings)
        self._channels = Channels(self._surroundings)
        self._parts: list[Part] = []

    def start(self) -> None:
        surroundings, wanted = self._surroundings, self._asked.tools
        tools: list[Tool] = []
        others: list[Part] = []
        if NAN in wanted:
            tools.append(NotFinite(surroundings))
        if COLLECTIVES in wanted:
            results = Results(surroundings)
            tools.append(results)
            others.append(Replicas(surroundings, self._channels, results.readings))
        if STREAMS in wanted:
            tools.append(Streams(surroundings))
        flights = Flights(surroundings, self._channels, tools)
        # In this order they are also flushed.
        self._parts = [self, self._channels, flights, Kernels(surroundings, tools), *others, *tools]
        try:
            for part in self._parts:
                self.watcher.add(part)
                part.install_hooks()
        except Exception as error:  # a newer torch may lack a private name
            self._stop_for(error)

    def write_everything_down(self) -> None:
        """Call this at the end of each phase of a test, and at the end of the process."""
        for part in self._parts:
            part.guarded(part.flush)()
        self.guarded(self.ledger.save)()

    def after_fork(self) -> None:
        self.ledger.begin_again()

    def stop(self) -> None:
        parts, self._parts = self._parts, []
        super().stop()
        for part in parts:
            if part is not self:
                part.stop()

    def _stop_for(self, error: Exception) -> None:
        self.stop()
        reason = f"{type(error).__name__}: {message_of(error)}".partition("\n")[0]
        reason = describing.text(reason, _LONGEST_ERROR)
        asked.note_fault(self._folder, reason)
        with suppress(Exception):
            self.ledger.keep({"is": "fault", "reason": reason}, "fault")
