"""What decides how a template, a collector or a rank starts, and which of them can be shared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from pytest_cudarepro._isolation.parent.environment import HASH_SEED
from pytest_cudarepro._isolation.protocol.messages import (
    RANDOMLY_SEED,
    VARIES_SEED,
    Invocation,
    Spawn,
    SpawnInvocation,
    Variables,
)
from pytest_cudarepro._plan.markers import Env
from pytest_cudarepro._util.unpatched import os


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    """What is the same for every process that one pytest run starts."""

    environ: dict[str, str]
    preload: tuple[str, ...]
    own_preload: tuple[str, ...]
    """Modules that are known to read none of the variables that can be set late."""
    harness_preload: tuple[str, ...]
    """More such modules, which a template for plain processes must not have."""
    fast_path: bool
    startup_timeout: float
    folder: Path
    lease_file: Path | None
    seed: int
    """Decides every hash seed, and every random number that the user's code does not seed."""


@dataclass(frozen=True, kw_only=True)
class TemplateKey:
    """What tells one template from another. Ranks with equal keys can share one."""

    env: Env
    """The variables that must be set when the interpreter starts."""
    draw: int
    is_plain: bool = False
    """Whether it is for the ranks of plain processes (`Spawn.is_plain`)."""


@dataclass(frozen=True, kw_only=True)
class Imports:
    """What a rank imports, and how. Ranks with equal imports can share a collector."""

    template: TemplateKey
    variables: Env
    files: tuple[Path, ...] = ()
    spawn: Spawn | None = None
    """Set for an adopted rank, which imports its module and starts no pytest."""


class InvocationMaker:
    """The maker of each child's invocation: the parent's, with its own files, seed and folder."""

    def __init__(
        self, settings: PoolSettings, of_parent: Callable[[Spawn | None], Invocation]
    ) -> None:
        self._settings = settings
        self._of_parent = of_parent
        self._numbers = count()

    def make(self, imports: Imports) -> Invocation:
        # The user's processes choose their own hash seeds, as they would under torchrun.
        variables = {HASH_SEED: self._settings.environ.get(HASH_SEED), **dict(imports.variables)}
        invocation = replace(
            self._of_parent(imports.spawn),
            variables=variables,
            basetemp=self._settings.folder / f"collector-{next(self._numbers)}",
            seed=self._seed_of(imports, variables),
        )
        if isinstance(invocation, SpawnInvocation):
            return invocation
        options = dict(invocation.options)
        if options.get(VARIES_SEED):
            options[RANDOMLY_SEED] += imports.template.draw
        sys_path = [*_python_path(variables), *invocation.sys_path]
        return replace(invocation, files=imports.files, sys_path=sys_path, options=options)

    def _seed_of(self, imports: Imports, variables: Variables) -> str:
        """The seed for the random numbers of the imports, which differs from rank to rank."""
        process_name = variables.get("RANK")
        if imports.spawn:
            process_name = imports.spawn.name
        file_names = [file.name for file in imports.files]
        draw = imports.template.draw
        return f"{self._settings.seed} {draw} {variables[HASH_SEED]} {process_name} {file_names}"


def _python_path(variables: Variables) -> list[str]:
    """The folders that a `PYTHONPATH` among these variables puts in front of `sys.path`."""
    value = variables.get("PYTHONPATH")
    if not value:
        return []
    return [os.path.abspath(entry) for entry in value.split(os.pathsep) if entry]
