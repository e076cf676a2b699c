"""Reading from pytest's configuration how children are to be started."""

from __future__ import annotations

import os
import re
import secrets
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest

from pytest_cudarepro._compat import plugins_api, pytest_api, spawn_api
from pytest_cudarepro._hardware.torchrun import STORE_VARIABLE
from pytest_cudarepro._isolation.parent.pool import Pool
from pytest_cudarepro._isolation.parent.start_up import PoolSettings
from pytest_cudarepro._isolation.protocol.messages import (
    RANDOMLY_SEED,
    VARIES_SEED,
    Invocation,
    PytestInvocation,
    Spawn,
    SpawnInvocation,
)
from pytest_cudarepro._isolation.protocol.relay import HAS_LOG_FILE
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.names import SEED_VARIABLE, TORCHRUN_VARIABLE

_OF_ADAPTERS = (
    "pytest_cudarepro._adapters.pytorch_fresh",
    "pytest_cudarepro._adapters.pytorch_lasting",
    "pytest_cudarepro._adapters.torch_spawn",
)
"""What each adopted rank would otherwise import."""
_OF_HARNESSES = ("torch._dynamo",)
"""What PyTorch's harnesses import, which takes seconds."""
_OF_TORCHRUN = (TORCHRUN_VARIABLE, STORE_VARIABLE)


def make_pool(
    config: pytest.Config,
    *,
    environ: dict[str, str],
    lease_file: Path | None,
    notify: Callable[[str], None],
    seed: int,
) -> Pool:
    """The pool of templates for this run, which pytest closes at its end."""
    own_preload: tuple[str, ...] = ()
    harness_preload: tuple[str, ...] = ()
    if options.flag(config, "--adopt-ranks"):
        own_preload = _OF_ADAPTERS
        harness_preload = _OF_HARNESSES
    settings = PoolSettings(
        environ={name: value for name, value in environ.items() if name not in _OF_TORCHRUN},
        preload=tuple(options.setting(config, "cudarepro_preload")),
        own_preload=own_preload,
        harness_preload=harness_preload,
        fast_path=options.setting(config, "cudarepro_fast_path"),
        startup_timeout=options.seconds(config, "cudarepro_startup_timeout"),
        folder=pytest_api.temp_factory(config).mktemp("cudarepro"),
        lease_file=lease_file,
        seed=seed,
    )
    pool = Pool(settings, partial(_invocation, config), notify)
    config.add_cleanup(pool.close)
    return pool


def choose_seed(environ: dict[str, str]) -> int:
    """The seed that the user has set, or else a random one."""
    chosen = environ.get(SEED_VARIABLE, "").strip()
    if not chosen:
        return secrets.randbits(32)
    if not re.fullmatch(r"[0-9]{1,20}", chosen):
        raise pytest.UsageError(f"{SEED_VARIABLE}: expected the number from a failure's report")
    return int(chosen)


def _invocation(config: pytest.Config, spawn: Spawn | None) -> Invocation:
    if spawn:
        return _as_spawned(config, spawn)
    return _as_pytest(config)


def _as_spawned(config: pytest.Config, spawn: Spawn) -> SpawnInvocation:
    return SpawnInvocation(
        spawn=spawn,
        sys_path=[str(entry) for entry in sys.path],
        preparation=spawn_api.preparation(),
        coverage=plugins_api.coverage_arguments(config),
        traceback_style=config.getoption("tbstyle", "auto"),
        shows_locals=config.getoption("showlocals", False),
    )


def _as_pytest(config: pytest.Config) -> PytestInvocation:
    given = config.invocation_params
    _, log_file = pytest_api.log_handlers(config)
    has_log_file = log_file is not None and getattr(log_file.stream, "name", None) != os.devnull
    junit_file = None
    if pytest_api.writes_junit(config):
        # A rank's JUnit writer only gathers what its tests record, which the rank then reports.
        junit_file = os.devnull
    return PytestInvocation(
        args=[str(arg) for arg in given.args],
        plugins=[plugin for plugin in given.plugins or () if isinstance(plugin, str)],
        argv=list(sys.argv),
        directory=given.dir,
        sys_path=[str(entry) for entry in sys.path],
        markers=list(config.getini("markers")),
        options={HAS_LOG_FILE: has_log_file, "xmlpath": junit_file} | _randomly(config),
        workerinput=getattr(config, "workerinput", None),
    )


def _randomly(config: pytest.Config) -> dict[str, object]:
    """The options that give all ranks pytest-randomly's seed, and repeats others, as new runs."""
    seed = config.getoption(RANDOMLY_SEED, None)
    if seed is None:
        return {}
    is_chosen = getattr(config.known_args_namespace, RANDOMLY_SEED, None) != "default"
    return {RANDOMLY_SEED: seed, VARIES_SEED: not is_chosen}
