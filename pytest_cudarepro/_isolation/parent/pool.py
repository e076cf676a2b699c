"""Finding the process to fork each rank from: started on demand, few kept alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._isolation.parent.collector_cache import CollectorCache
from pytest_cudarepro._isolation.parent.environment import HASH_SEED, hash_seed, read_at_import
from pytest_cudarepro._isolation.parent.fork_server_handle import Collector, ForkServer
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.preforked import PreforkedRanks
from pytest_cudarepro._isolation.parent.start_up import (
    Imports,
    InvocationMaker,
    PoolSettings,
    TemplateKey,
)
from pytest_cudarepro._isolation.parent.store import Port
from pytest_cudarepro._isolation.parent.template_cache import TemplateCache
from pytest_cudarepro._isolation.protocol.messages import Invocation, Selected, Spawn
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan.markers import Env

_NO_SURVEY = (
    "--ranks ran only the tests that rank 0 collects, because a rank cannot collect without making"
    " a process group; make it in a fixture"
)


@dataclass(frozen=True, kw_only=True)
class RankOrigin:
    """Where one rank is forked from, and what it has then still to import."""

    imports: Imports
    server: ForkServer
    invocation: Invocation | None
    """`None` where the server is a collector, which has done the imports."""


class Pool:
    """All that one pytest run keeps between its isolated tests, so that the next starts quickly.

    That is its templates, its collectors, the ranks that were forked ahead, and `MASTER_PORT`.
    Making a pool starts nothing. For each test, the launcher asks `origins` where to fork the ranks
    from, and that starts whatever is missing. `close` ends every process, and returns once they are
    gone or have outlived SIGKILL.

    All ranks of a test take the same path. On the fast path they are forked from collectors. On
    the plain path they are forked from templates, and do their imports themselves.
    """

    def __init__(
        self,
        settings: PoolSettings,
        invocation_of_parent: Callable[[Spawn | None], Invocation],
        notify: Callable[[str], None],
    ) -> None:
        self.settings = settings
        self.preforked = PreforkedRanks()
        self.port = Port()
        self._notify = notify
        self._invocations = InvocationMaker(settings, invocation_of_parent)
        self._templates = TemplateCache(settings, self._invocations, notify)
        self._collectors = CollectorCache(
            templates=self._templates,
            invocations=self._invocations,
            preforked=self.preforked,
            startup_timeout=settings.startup_timeout,
            notify=notify,
        )

    @property
    def has_survivors(self) -> bool:
        """Whether a process has outlived SIGKILL, as one that is stuck in the driver can."""
        return self._templates.has_survivors

    def warm_up(self, ranks: int, *, is_plain: bool) -> None:
        """Start the templates that a test with this many ranks and no `env` would need."""
        with suppress(HarnessError):  # the test that needs it will be told
            for rank in range(ranks):
                key = self.template_key(env=(), rank=rank, draw=0, is_plain=is_plain)
                self._templates.start(key)

    def template_key(
        self, *, env: Env, rank: int, draw: int, is_plain: bool = False
    ) -> TemplateKey:
        """The key of a rank's template: the part of `env` that is read early, and a hash seed."""
        early = dict(read_at_import(env, preloading=bool(self.settings.preload)))
        chosen_seed = early.get(HASH_SEED, self.settings.environ.get(HASH_SEED))
        if chosen_seed in (None, "", "random"):
            early[HASH_SEED] = str(hash_seed(self.settings.seed, draw, rank))
        return TemplateKey(env=tuple(sorted(early.items())), draw=draw, is_plain=is_plain)

    def origins(self, wanted: Sequence[Imports], later: Sequence[TemplateKey]) -> list[RankOrigin]:
        """A ready server for each rank. The templates in `later` are only started."""
        templates = self._templates.ready([imports.template for imports in wanted], later)
        collectors = None
        if self.settings.fast_path:
            collectors = self._collectors.ready(wanted)
        origins = []
        if collectors:
            for imports, collector in zip(wanted, collectors, strict=True):
                origins.append(RankOrigin(imports=imports, server=collector, invocation=None))
        else:
            for imports, template in zip(wanted, templates, strict=True):
                origins.append(self._plain_origin(imports, template))
        return origins

    def fresh_origins(self, wanted: Sequence[Imports]) -> list[RankOrigin]:
        """For ranks that exec a fresh interpreter, and need a template only to watch over them."""
        [template] = self._templates.ready([None])
        return [self._plain_origin(imports, template) for imports in wanted]

    def survey(self, ranks: int) -> list[Selected]:
        """What the command line selects for each rank. All have one hash seed, so one order."""
        key = self.template_key(env=(), rank=0, draw=0)
        [template] = self._templates.ready([key])
        topology = Topology.on_this_host(
            ranks=ranks, places=ranks, port=self.port.number, store=Path()
        )
        with ExitStack() as cleanup:
            surveys = []
            for rank in range(ranks):
                variables = tuple(topology.variables_of(rank).items())
                invocation = self._invocations.make(Imports(template=key, variables=variables))
                survey = Collector(template, invocation, role="survey")
                cleanup.callback(survey.close)
                surveys.append(survey)
            selections = []
            for rank, survey in enumerate(surveys):
                selected = self._selection_of(survey, rank)
                if selected is None:
                    self._notify(_NO_SURVEY)
                    return []
                selections.append(selected)
            return selections

    def close(self) -> None:
        self.preforked.discard()
        self.port.close()
        self._templates.close()

    def _plain_origin(self, imports: Imports, template: ForkServer) -> RankOrigin:
        invocation = self._invocations.make(imports)
        return RankOrigin(imports=imports, server=template, invocation=invocation)

    def _selection_of(self, survey: Collector, rank: int) -> Selected | None:
        try:
            return survey.selection(self.settings.startup_timeout)
        except EOFError:
            what = "died"
        except TimeoutError:
            what = "hung"
        output = survey.template.output()
        raise HarnessError(
            f"rank {rank} {what} while it collected the tests. The output:\n{output}"
        )
