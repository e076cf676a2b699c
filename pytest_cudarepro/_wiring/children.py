"""The parent's children: its pool of templates, and the crew that a series keeps."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from pathlib import Path

import pytest

from pytest_cudarepro import _options, _pytest_api
from pytest_cudarepro._diagnosis import sanitizer
from pytest_cudarepro._diagnosis.failure import is_echo
from pytest_cudarepro._isolation import launcher
from pytest_cudarepro._isolation.child_session import key_of
from pytest_cudarepro._isolation.crew import Crew, Surroundings
from pytest_cudarepro._isolation.launcher import Assignment
from pytest_cudarepro._isolation.messages import Session, SetUp
from pytest_cudarepro._isolation.outcome import HarnessError
from pytest_cudarepro._isolation.pool import Pool, PoolSettings
from pytest_cudarepro._plan import Launch
from pytest_cudarepro._wiring.attempt import Attempt
from pytest_cudarepro._wiring.hardware import Hardware
from pytest_cudarepro._wiring.terminal import Terminal


@dataclass(frozen=True)
class Job:
    """A test that is to run in children, with all that is decided about it."""

    item: pytest.Item
    launch: Launch
    assignment: Assignment
    timeout: float
    swept: bool


class Children:
    def __init__(
        self, config: pytest.Config, hardware: Hardware, environ: dict[str, str], terminal: Terminal
    ) -> None:
        self.notices: list[str] = []
        self._config = config
        self._hardware = hardware
        self._environ = environ
        self._terminal = terminal
        self._numbers = count()
        self._crew: Crew | None = None
        self._ahead: tuple[Job, Attempt] | None = None

    @property
    def next_job(self) -> Job | None:
        """The test that the crew has been kept for, and has begun to set up."""
        return self._ahead[0] if self._ahead else None

    @cached_property
    def pool(self) -> Pool:
        config = self._config
        settings = PoolSettings(
            self._environ,
            tuple(config.getini("cudarepro_preload")),
            config.getini("cudarepro_fast_path"),
            _options.seconds(config, "cudarepro_startup_timeout"),
            _pytest_api.temp_factory(config).mktemp("cudarepro"),
            self._hardware.lease_file,
        )
        pool = Pool(settings, self._session, self.notices.append)
        config.add_cleanup(pool.close)
        return pool

    def set_up_ahead(self, job: Job) -> None:
        """Let a crew that is still whole start on this test while the parent reports the last."""
        if self._crew and self._crew.is_whole:
            order = self._order(job, debug=not job.swept)
            attempt = Attempt(self._crew, order, job.item.path, [])
            attempt.order_set_up(rendezvous=False)
            self._crew.log_to(order.folder)  # nothing is read before this, so they need not wait
            self._ahead = job, attempt

    def set_up(self, job: Job, *, debug: bool = True) -> Attempt:
        """An attempt that has been through set-up, in the kept crew if there is one."""
        if self._ahead and self.next_job is job:
            (_, attempt), self._ahead = self._ahead, None
            attempt.await_set_up()
            return attempt
        self.end_crew()
        order = self._order(job, debug=debug)
        folder = order.folder
        folder.mkdir()
        self._crew = crew = Crew(self._surroundings())
        launch, logs, wrapper = self._under_sanitizer(job, folder)
        launcher.fill(crew, self.pool, launch, job.assignment, folder, wrapper)
        attempt = Attempt(crew, order, job.item.path, logs)
        if attempt.start(self.pool.settings.startup_timeout):
            self.pool.spares.restock([] if launch.reuse else [rank.forker for rank in crew.ranks])
            attempt.order_set_up(rendezvous=bool(launch.backend))
            attempt.await_set_up()
        return attempt

    def wind_down(self) -> None:
        """End the crew, after tearing down what it has set up for a test that will not run."""
        ahead, self._ahead = self._ahead, None
        try:
            if ahead:
                attempt = ahead[1]
                attempt.await_set_up()
                attempt.finish()
                teardown = attempt.result.phases.get("teardown")
                if teardown and teardown.failure:
                    self._terminal.say(f"after the last reused test: {teardown.failure.summary}")
        except HarnessError as error:
            self._terminal.say(f"after the last reused test: {error}")
        finally:
            self.end_crew()

    def end_crew(self) -> None:
        """However the last attempt ended, its processes are gone after this."""
        crew, self._crew, self._ahead = self._crew, None, None
        if crew:
            crew.close()

    def close(self) -> None:
        self.end_crew()
        if "pool" in vars(self):
            self.pool.close()

    def _order(self, job: Job, *, debug: bool) -> SetUp:
        name = re.sub(r"\W", "_", job.item.name, flags=re.ASCII)[:40]
        return SetUp(
            key_of(job.item),
            self.pool.settings.folder / f"{next(self._numbers)}-{name}",
            _options.seconds(self._config, "cudarepro_timeout") if job.swept else job.timeout,
            swept=job.swept,
            check_leaks=_options.flag(self._config, "--cuda-leaks"),
            post_mortem=debug and self._config.getoption("usepdb", False),
        )

    def _under_sanitizer(
        self, job: Job, folder: Path
    ) -> tuple[Launch, list[Path], Callable[[int], list[str]] | None]:
        launch, settings = job.launch, job.launch.sanitize
        if settings is None:
            return launch, [], None
        program = sanitizer.find(os.environ)
        assert program is not None
        for name, value in sanitizer.variables(settings).items():
            launch = launch.with_variable(name, value)
        if settings.suppressions:
            settings = replace(
                settings, suppressions=str(job.item.path.parent / settings.suppressions)
            )
        logs = [folder / f"rank{rank}.sanitizer" for rank in range(launch.ranks)]
        commands = [sanitizer.command(program, settings, log) for log in logs]
        return launch, logs, commands.__getitem__

    def _surroundings(self) -> Surroundings:
        streams = self._config.getoption("capture", None) in ("no", "tee-sys")
        return Surroundings(
            is_echo,
            self._terminal.stream if streams else None,
            partial(_pytest_api.real_stdin, self._config),
            self._terminal.tick,
        )

    def _session(self) -> Session:
        config, invocation = self._config, self._config.invocation_params
        seed = config.getoption("randomly_seed", None)
        return Session(
            args=[str(arg) for arg in invocation.args],
            plugins=[plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            argv=list(sys.argv),
            directory=invocation.dir,
            sys_path=[str(entry) for entry in sys.path],
            markers=list(config.getini("markers")),
            options={} if seed is None else {"randomly_seed": seed},
            workerinput=getattr(config, "workerinput", None),
        )
