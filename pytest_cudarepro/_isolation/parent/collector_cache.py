"""The collectors that the parent keeps alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pytest_cudarepro._isolation.parent.fork_server_handle import Collector
from pytest_cudarepro._isolation.parent.preforked import PreforkedRanks
from pytest_cudarepro._isolation.parent.start_up import Imports, InvocationMaker
from pytest_cudarepro._isolation.parent.template_cache import TemplateCache
from pytest_cudarepro._isolation.protocol.channel import poll_timeout
from pytest_cudarepro._isolation.protocol.messages import Ready
from pytest_cudarepro._util.unpatched import select, time

MAX_COLLECTORS = 16
"""A test with more ranks than this takes the plain path."""


class CollectorCache:
    """The live collectors, by what they have imported.

    A collector is forked when it is first asked for, and anew if it has died or its template has
    been closed. When there would be more than `MAX_COLLECTORS`, those that were used longest ago
    are closed. All end with their templates.

    Imports whose collector has once been unfit are never tried again, so their ranks take the
    plain path for the rest of the run.
    """

    def __init__(
        self,
        *,
        templates: TemplateCache,
        invocations: InvocationMaker,
        preforked: PreforkedRanks,
        startup_timeout: float,
        notify: Callable[[str], None],
    ) -> None:
        self._templates = templates
        self._invocations = invocations
        self._preforked = preforked
        self._startup_timeout = startup_timeout
        self._notify = notify
        self._collectors: dict[Imports, Collector] = {}
        """The one that was used last comes last."""
        self._unfit: set[Imports] = set()

    def ready(self, wanted: Sequence[Imports]) -> list[Collector] | None:
        """A ready collector for each rank, or `None`. Their templates must be ready.

        There is one for every rank or for none, since the ranks' imports may depend on each other.
        """
        needed = set(wanted)
        if len(needed) > MAX_COLLECTORS or not needed.isdisjoint(self._unfit):
            return None
        self._make_room(needed)
        collectors = {key: self._start(key) for key in dict.fromkeys(wanted)}
        unfit = self._first_unfit(collectors)
        if unfit is None:
            return [collectors[key] for key in wanted]
        self._unfit.add(unfit)
        self._preforked.discard()
        for key, collector in collectors.items():
            if key == unfit or not collector.ready:
                self._collectors.pop(key).close()
        return None

    def _make_room(self, needed: set[Imports]) -> None:
        idle = [key for key in self._collectors if key not in needed]
        while idle and len(idle) + len(needed) > MAX_COLLECTORS:
            self._collectors.pop(idle.pop(0)).close()

    def _start(self, key: Imports) -> Collector:
        """The collector for these imports, which may still be doing them."""
        collector = self._collectors.pop(key, None)
        if collector and (collector.closed or not collector.is_alive()):
            collector.close()
            collector = None
        if collector is None:
            collector = Collector(self._templates[key.template], self._invocations.make(key))
        self._collectors[key] = collector
        return collector

    def _first_unfit(self, collectors: dict[Imports, Collector]) -> Imports | None:
        """Wait for all at once, until one dies, hangs or names a problem. `None` if all are fit.

        A death or a hang is not reported here. On the plain path, each rank shows what is wrong.
        """
        deadline = time.monotonic() + self._startup_timeout
        while True:
            events = select.poll()
            starting = []
            for key, collector in collectors.items():
                try:
                    ready = collector.wait_until_ready(0)
                except EOFError:
                    return key
                except TimeoutError:
                    events.register(collector.channel, select.POLLIN)
                    starting.append(key)
                    continue
                if not self._check_fitness(key, collector, ready):
                    return key
            if not starting:
                return None
            if not events.poll(poll_timeout(deadline - time.monotonic())):
                return starting[0]

    def _check_fitness(self, key: Imports, collector: Collector, ready: Ready) -> bool:
        """Whether ranks can be forked from it. If not, the user is told of any remedy."""
        problem = ready.problem
        remedy = ready.remedy
        if collector.is_spoiled:
            problem = "registers an exit handler that removes files"
            remedy = "clean up in a fixture"
        if remedy:
            files = ", ".join(file.name for file in key.files)
            self._notify(
                f"{files}: importing it, a conftest or a plugin {problem},"
                f" so each rank imports them anew, which is slower; {remedy}"
            )
        return not problem
