"""The parent's templates and collectors: started on demand, few kept alive."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from pytest_cudarepro._isolation.environment import RANK_VARIABLES, read_at_import
from pytest_cudarepro._isolation.forker_handles import Collector, Forker, ForkerLost, Template
from pytest_cudarepro._isolation.messages import Session
from pytest_cudarepro._isolation.outcome import HarnessError
from pytest_cudarepro._isolation.spares import Spares
from pytest_cudarepro._markers import Env

MAX_TEMPLATES = 4
MAX_COLLECTORS = 4


@dataclass(frozen=True)
class Source:
    """Where one rank is forked from, and the session that it must start, if any."""

    forker: Forker
    session: Session | None


@dataclass(frozen=True)
class PoolSettings:
    environ: dict[str, str]
    preload: tuple[str, ...]
    fast_path: bool
    startup_timeout: float
    folder: Path
    lease_file: Path | None


class Pool:
    def __init__(
        self, settings: PoolSettings, session: Callable[[], Session], notify: Callable[[str], None]
    ) -> None:
        self.settings = settings
        self.spares = Spares()
        self._session = session
        self._notify = notify
        self._templates: dict[Env | None, Template] = {}
        self._plain: set[object] = set()
        self._numbers = count()

    def warm_up(self) -> None:
        with suppress(HarnessError):  # the test that needs it will be told
            self._template(())

    def sources(self, envs: Sequence[Env], devices: Env, files: tuple[Path, ...]) -> list[Source]:
        """A ready forker for each rank. They are all started before any is waited for."""
        keys = [read_at_import(env, preloading=bool(self.settings.preload)) for env in envs]
        self._make_room_for(keys)
        templates = [self._template(key) for key in keys]
        for template in templates:
            self._wait_for(template)
        ranks = list(zip(templates, [(*devices, *env) for env in envs], strict=True))
        collectors = [self._collector(template, env, files) for template, env in ranks]
        sources = [
            Source(collector, None)
            if collector and self._is_fit(collector, env, files)
            else Source(template, self._session_for(env, files))
            for collector, (template, env) in zip(collectors, ranks, strict=True)
        ]
        for template in templates:
            self._evict_collectors(template, keep=collectors)
        return sources

    def fresh_sources(
        self, envs: Sequence[Env], devices: Env, files: tuple[Path, ...]
    ) -> list[Source]:
        """For ranks that exec a fresh interpreter, and need a template only to watch over them."""
        self._make_room_for([None])
        template = self._template(None)
        self._wait_for(template)
        return [Source(template, self._session_for((*devices, *env), files)) for env in envs]

    def close(self) -> None:
        self.spares.discard()
        while self._templates:
            self._templates.popitem()[1].close()

    def _template(self, env: Env | None) -> Template:
        template = self._templates.pop(env, None)
        # One that died at rest has harmed no test. One that never got ready owes an explanation.
        if template and (template.closed or (template.ready and not template.is_alive())):
            template.close()
            template = None
        if template is None:
            settings = self.settings
            inherited = {**settings.environ, **dict.fromkeys(RANK_VARIABLES), **dict(env or ())}
            template = Template(
                [
                    str(settings.lease_file or ""),
                    *(() if env is None else ("torch", *settings.preload)),
                ],
                {name: value for name, value in inherited.items() if value is not None},
                self._session_for(env or (), ()),
                settings.folder / f"template-{next(self._numbers)}.log",
            )
        self._templates[env] = template
        return template

    def _wait_for(self, template: Template) -> None:
        seconds = self.settings.startup_timeout
        try:
            ready = template.wait_until_ready(seconds)
        except EOFError:
            raise ForkerLost(template, "died while starting") from None
        except TimeoutError:
            raise ForkerLost(template, f"did not start in {seconds:g} s") from None
        if ready.problem:
            template.close()
            raise HarnessError(f"{ready.problem}; {ready.remedy}")

    def _collector(self, template: Template, env: Env, files: tuple[Path, ...]) -> Collector | None:
        if not self.settings.fast_path or (env, files) in self._plain:
            return None
        collector = template.collectors.pop((env, files), None)
        if collector and collector.ready and not collector.is_alive():
            collector.close()
            collector = None
        collector = collector or Collector(template, self._session_for(env, files))
        template.collectors[env, files] = collector
        return collector

    def _is_fit(self, collector: Collector, env: Env, files: tuple[Path, ...]) -> bool:
        if (env, files) in self._plain:
            return False
        with suppress(EOFError, TimeoutError):  # on the plain path each rank shows what is wrong
            ready = collector.wait_until_ready(self.settings.startup_timeout)
            if not ready.problem:
                return True
            if ready.remedy:
                self._notify(
                    f"{', '.join(file.name for file in files)}: importing it, a conftest or a"
                    f" plugin {ready.problem}, so each rank imports them anew, which is slower;"
                    f" {ready.remedy}"
                )
        self._plain.add((env, files))
        collector.template.collectors.pop((env, files)).close()
        return False

    def _session_for(self, env: Env, files: tuple[Path, ...]) -> Session:
        session, variables = self._session(), dict(env)
        sys_path = session.sys_path
        if "PYTHONPATH" in variables:
            added = (variables["PYTHONPATH"] or "").split(os.pathsep)
            sys_path = [*(os.path.abspath(entry) for entry in added if entry), *sys_path]
        basetemp = self.settings.folder / f"collector-{next(self._numbers)}"
        return replace(
            session, files=files, variables=variables, sys_path=sys_path, basetemp=basetemp
        )

    def _make_room_for(self, keys: Sequence[Env | None]) -> None:
        idle = [key for key in self._templates if key not in keys]
        for key in idle[: max(len(idle) + len(set(keys)) - MAX_TEMPLATES, 0)]:
            self._templates.pop(key).close()

    def _evict_collectors(self, template: Template, keep: Sequence[Collector | None]) -> None:
        idle = [key for key, collector in template.collectors.items() if collector not in keep]
        for key in idle[: max(len(template.collectors) - MAX_COLLECTORS, 0)]:
            template.collectors.pop(key).close()
