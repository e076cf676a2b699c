"""The parent's templates and collectors: started on demand, few kept alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

from pytest_cudarepro._isolation.parent.environment import HASH_SEED, hash_seed, read_at_import
from pytest_cudarepro._isolation.parent.fork_server_handle import (
    ANSWER_SECONDS,
    Collector,
    ForkServer,
    ForkServerLost,
    Template,
)
from pytest_cudarepro._isolation.parent.preforked import PreforkedRanks
from pytest_cudarepro._isolation.parent.store import Port
from pytest_cudarepro._isolation.protocol.messages import (
    RANDOMLY_SEED,
    RANK_VARIABLES,
    VARIES_SEED,
    Invocation,
    PytestInvocation,
    Selected,
    Spawn,
    SpawnInvocation,
)
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan.markers import Env
from pytest_cudarepro._util.unpatched import os, select, time

MAX_TEMPLATES = 4
MAX_COLLECTORS = 16
"""A test with more ranks than this takes the plain path."""
_NO_SURVEY = (
    "--ranks ran only the tests that rank 0 collects, because a rank cannot collect without making"
    " a process group; make it in a fixture"
)


@dataclass(frozen=True)
class Source:
    """Where one rank is forked from, and the session that it must start, if any."""

    server: ForkServer
    session: Invocation | None


@dataclass(frozen=True)
class PoolSettings:
    environ: dict[str, str]
    preload: tuple[str, ...]
    own_preload: tuple[str, ...]
    """Modules that are known to read none of the variables that can be set late."""
    fast_path: bool
    startup_timeout: float
    folder: Path
    lease_file: Path | None
    seed: int
    """Decides every hash seed, and every random number that the user's code does not seed."""


class Start(NamedTuple):
    """What tells one template from another."""

    env: Env
    draw: int


class Imports(NamedTuple):
    """What a rank has imported, and how."""

    template: Start
    variables: Env
    files: tuple[Path, ...]
    spawn: Spawn | None = None
    """Set for an adopted rank, which imports its module and starts no pytest."""


class Pool:
    def __init__(
        self,
        settings: PoolSettings,
        session: Callable[[Spawn | None], Invocation],
        notify: Callable[[str], None],
    ) -> None:
        self.settings = settings
        self.preforked = PreforkedRanks()
        self.port = Port()
        self._session = session
        self._notify = notify
        self._preload = list(dict.fromkeys([*settings.own_preload, *settings.preload]))
        self._templates: dict[Start | None, Template] = {}
        self._started: list[Template] = []
        self._collectors: dict[Imports, Collector] = {}
        self._plain: set[Imports] = set()
        self._numbers = count()

    @property
    def has_survivors(self) -> bool:
        """Whether a process has outlived SIGKILL, as one that is stuck in the driver can."""
        self._started = [each for each in self._started if not each.closed or each.lingers]
        return any(template.closed for template in self._started)

    def warm_up(self, ranks: int) -> None:
        with suppress(HarnessError):  # the test that needs it will be told
            for rank in range(ranks):
                self._template(self.start_of((), rank, 0))

    def start_of(self, env: Env, rank: int, draw: int) -> Start:
        """With the variables that a rank needs from the start of its interpreter."""
        early = dict(read_at_import(env, preloading=bool(self.settings.preload)))
        if early.get(HASH_SEED, self.settings.environ.get(HASH_SEED)) in (None, "", "random"):
            early[HASH_SEED] = str(hash_seed(self.settings.seed, draw, rank))
        return Start(tuple(sorted(early.items())), draw)

    def sources(self, wanted: Sequence[Imports], later: Sequence[Start]) -> list[Source]:
        """A ready server for each rank. They are all started before any is waited for.

        The templates in `later` are only started.
        """
        templates = self._ready_templates([each.template for each in wanted], later)
        is_few = len(set(wanted)) <= MAX_COLLECTORS
        if self.settings.fast_path and is_few and (collectors := self._fit_collectors(wanted)):
            return [Source(collector, None) for collector in collectors]
        return [
            Source(template, self._session_for(each))
            for template, each in zip(templates, wanted, strict=True)
        ]

    def fresh_sources(self, wanted: Sequence[Imports]) -> list[Source]:
        """For ranks that exec a fresh interpreter, and need a template only to watch over them."""
        [template] = self._ready_templates([None])
        return [Source(template, self._session_for(each)) for each in wanted]

    def survey(self, ranks: int) -> list[Selected]:
        """What the command line selects for each rank. All have one hash seed, so one order."""
        start = self.start_of((), 0, 0)
        [template] = self._ready_templates([start])
        topology = Topology.on_this_host(ranks, ranks, self.port.number, Path())
        with ExitStack() as cleanup:
            surveys = []
            for rank in range(ranks):
                imports = Imports(start, tuple(topology.variables_of(rank).items()), ())
                surveys.append(Collector(template, self._session_for(imports), "survey"))
                cleanup.callback(surveys[-1].close)
            selections: list[Selected] = []
            try:
                for survey in surveys:
                    if (selected := survey.selection(self.settings.startup_timeout)) is None:
                        self._notify(_NO_SURVEY)
                        return []
                    selections.append(selected)
            except (EOFError, TimeoutError) as error:
                what = "died" if isinstance(error, EOFError) else "hung"
                raise HarnessError(
                    f"rank {len(selections)} {what} while it collected the tests."
                    f" The output:\n{template.output()}"
                ) from None
            return selections

    def close(self) -> None:
        self.preforked.discard()
        self.port.close()
        while self._templates:
            self._templates.popitem()[1].close()

    def _ready_templates(
        self, keys: Sequence[Start | None], later: Sequence[Start] = ()
    ) -> list[Template]:
        busy = {*keys, *later}
        idle = [key for key in self._templates if key not in busy]
        for key in idle[: max(len(idle) + len(busy) - MAX_TEMPLATES, 0)]:
            self._templates.pop(key).close()
        templates = {key: self._template(key) for key in dict.fromkeys(keys)}
        for key in later:
            self._template(key)
        try:
            if all(map(self._is_ready, templates.values())):
                return [templates[key] for key in keys]
        except HarnessError:
            for template in templates.values():  # or the next test would get the same error
                if not template.ready:
                    template.close()
            raise
        return self._ready_templates(keys, later)

    def _template(self, start: Start | None) -> Template:
        template = self._templates.pop(start, None)
        if template and (template.closed or template.has_died_blamelessly()):
            template.close()
            template = None
        if template is None:
            settings, own = self.settings, start or Start((), 0)
            inherited = {**settings.environ, **dict.fromkeys(RANK_VARIABLES), **dict(own.env)}
            session = self._session_for(Imports(own, own.env, ()))
            assert isinstance(session, PytestInvocation)
            template = Template(
                [
                    *(str(settings.lease_file or ""), session.seed, str(session.basetemp)),
                    *(() if start is None else ("torch", *self._preload)),
                ],
                {name: value for name, value in inherited.items() if value is not None},
                session,
                settings.folder / f"template-{next(self._numbers)}.log",
                min(ANSWER_SECONDS, max(settings.startup_timeout, 10)),
            )
            self._started.append(template)
        self._templates[start] = template
        return template

    def _is_ready(self, template: Template) -> bool:
        """False where it must be started again, with less to preload."""
        seconds = self.settings.startup_timeout
        try:
            ready = template.wait_until_ready(seconds)
        except EOFError:
            raise ForkServerLost(template, "died while starting") from None
        except TimeoutError:
            raise ForkServerLost(template, f"did not start in {seconds:g} s") from None
        if not ready.problem:
            return True
        template.close()
        if ready.unfit_module is None:
            raise HarnessError(f"{ready.problem}; {ready.remedy}")
        if ready.unfit_module in self._preload:
            self._preload.remove(ready.unfit_module)
            self._notify(f"cudarepro_preload: {ready.problem}, so it was not preloaded")
        return False

    def _fit_collectors(self, wanted: Sequence[Imports]) -> list[Collector] | None:
        """One for every rank or for none, since the ranks' imports may depend on each other."""
        if self._plain.intersection(wanted):
            return None
        idle = [key for key in self._collectors if key not in wanted]
        for key in idle[: max(len(idle) + len(set(wanted)) - MAX_COLLECTORS, 0)]:
            self._collectors.pop(key).close()
        collectors = {key: self._collector(key) for key in dict.fromkeys(wanted)}
        unfit = self._first_unfit(collectors)
        if unfit is None:
            return [collectors[key] for key in wanted]
        self._plain.add(unfit)
        self.preforked.discard()
        for key, collector in collectors.items():
            if key == unfit or not collector.ready:
                self._collectors.pop(key).close()
        return None

    def _collector(self, key: Imports) -> Collector:
        collector = self._collectors.pop(key, None)
        if collector and (collector.closed or not collector.is_alive()):
            collector.close()
            collector = None
        collector = collector or Collector(self._templates[key.template], self._session_for(key))
        self._collectors[key] = collector
        return collector

    def _first_unfit(self, collectors: dict[Imports, Collector]) -> Imports | None:
        """On the plain path, each rank then shows what is wrong."""
        deadline = time.monotonic() + self.settings.startup_timeout
        while True:
            events, starting = select.poll(), []
            for key, collector in collectors.items():
                try:
                    ready = collector.wait_until_ready(0)
                except EOFError:
                    return key
                except TimeoutError:
                    events.register(collector.channel, select.POLLIN)
                    starting.append(key)
                    continue
                if collector.is_spoiled:
                    problem = "registers an exit handler that removes files"
                    ready = replace(ready, problem=problem, remedy="clean up in a fixture")
                if ready.remedy:
                    self._notify(
                        f"{', '.join(file.name for file in key.files)}: importing it, a conftest or"
                        f" a plugin {ready.problem}, so each rank imports them anew, which is"
                        f" slower; {ready.remedy}"
                    )
                if ready.problem:
                    return key
            if not starting:
                return None
            if not events.poll(min(max(deadline - time.monotonic(), 0), 86400) * 1000):
                return starting[0]

    def _session_for(self, imports: Imports) -> Invocation:
        session = self._session(imports.spawn)
        # The user's processes choose their own hash seeds, as they would under torchrun.
        variables = {HASH_SEED: self.settings.environ.get(HASH_SEED), **dict(imports.variables)}
        who = imports.spawn.name if imports.spawn else variables.get("RANK")
        names = [file.name for file in imports.files]
        seed = f"{self.settings.seed} {imports.template.draw} {variables[HASH_SEED]} {who} {names}"
        basetemp = self.settings.folder / f"collector-{next(self._numbers)}"
        session = replace(session, variables=variables, basetemp=basetemp, seed=seed)
        if isinstance(session, SpawnInvocation):
            return session
        added = (variables.get("PYTHONPATH") or "").split(os.pathsep)
        sys_path = [*(os.path.abspath(entry) for entry in added if entry), *session.sys_path]
        options = dict(session.options)
        if options.get(VARIES_SEED):
            options[RANDOMLY_SEED] += imports.template.draw
        return replace(session, files=imports.files, sys_path=sys_path, options=options)
