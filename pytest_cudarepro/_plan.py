"""From a test's markers and fixtures to one frozen Plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from pytest_cudarepro import _markers
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._markers import Bug, Env, GpuNeeds, Mark, Processes, Sanitize

_T = TypeVar("_T")


@dataclass(frozen=True)
class Launch:
    """The processes to run a test in. Tests with equal launches can share processes."""

    envs: tuple[Env, ...] = ((),)
    """One for each rank."""
    backend: str | None = None
    """`None` where the test is isolated but not ranked."""
    timeout: float | None = None
    reuse: bool = False
    sanitize: Sanitize | None = None

    @property
    def ranks(self) -> int:
        return len(self.envs)

    def with_variable(self, name: str, value: str) -> Launch:
        envs = tuple(tuple(sorted({**dict(env), name: value}.items())) for env in self.envs)
        return replace(self, envs=envs)


@dataclass(frozen=True)
class Plan:
    launch: Launch | None = None
    gpu: GpuNeeds | None = None
    min_gpus: int = 0
    """How few GPUs will do if ranks may share them."""
    versions: tuple[tuple[str, str], ...] = ()
    bug: Bug | None = None
    control: bool = False
    fixtures: frozenset[str] = frozenset()

    @property
    def backend(self) -> str | None:
        return self.launch.backend if self.launch else None

    @property
    def automatic_markers(self) -> list[str]:
        return [name for name in (self.backend, "gpu" if self.gpu else None) if name]

    @property
    def needs_cuda_build(self) -> bool:
        """A bare `gpu` marker does not: such a test may use the GPU without torch."""
        in_catalogue = self.bug is not None or self.control
        return self.gpu is not None and (
            in_catalogue or self.backend == "nccl" or "cuda_device" in self.fixtures
        )


def make_plan(
    marks: Mapping[str, Mark],
    fixtures: Collection[str],
    *,
    backend: str | None = None,
    sanitize_all: Sanitize | None = None,
) -> Plan:
    """`marks` has the closest mark of each name; `backend` is the test's parameter, if any."""

    def read(reader: Callable[..., _T]) -> _T | None:
        mark = marks.get(reader.__name__)
        return None if mark is None else _markers.read(mark, reader)

    ranked, isolated = read(_markers.ranks), read(_markers.cuda_isolated)
    if ranked is None and "process_group" in fixtures:
        ranked = Processes(2, ("nccl",))
    asked = read(_markers.gpu)
    if asked is None and ("gpus" in fixtures or "cuda_device" in fixtures):
        asked = GpuNeeds()
    sanitize = read(_markers.sanitize) or sanitize_all

    launch = None
    if ranked or isolated or sanitize or "launch_blocking" in fixtures:
        launch = _launch(ranked or Processes(), isolated or Processes(), backend, sanitize)
        if "launch_blocking" in fixtures:
            launch = launch.with_variable("CUDA_LAUNCH_BLOCKING", "1")
    elif asked and asked.count > 1:
        launch = Launch()

    gpu, min_gpus = asked, asked.count if asked else 0
    if launch and launch.backend == "nccl":
        gpu = replace(asked or GpuNeeds(), count=max(min_gpus, launch.ranks))
        min_gpus = gpu.count if gpu.nvlink or gpu.p2p else max(min_gpus, 1)

    bug, control = read(_markers.repro), bool(read(_markers.control))
    return Plan(
        launch,
        gpu,
        min_gpus,
        read(_markers.versions) or (),
        # A module's `repro` mark does not make a bug of the control beside it.
        None if control else bug,
        control,
        frozenset(fixtures),
    )


def _launch(
    ranked: Processes, isolated: Processes, backend: str | None, sanitize: Sanitize | None
) -> Launch:
    if backend not in ranked.backends:
        if len(ranked.backends) > 1:
            raise BadInput(
                f"ranks(backend={ranked.backends!r}): expected one backend, as a unittest"
                " method or a pytest.param cannot be parametrized"
            )
        backend = ranked.backends[0] if ranked.backends else None
    common, own = dict(isolated.env) | dict(ranked.env), dict(ranked.rank_env)
    return Launch(
        tuple(
            tuple(sorted((common | dict(own.get(rank, ()))).items()))
            for rank in range(ranked.count)
        ),
        backend,
        ranked.timeout or isolated.timeout,
        # The sanitizer gives its verdict only when the process ends.
        (ranked.reuse or isolated.reuse) and sanitize is None,
        sanitize,
    )
