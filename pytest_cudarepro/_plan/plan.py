"""From a test's markers and fixtures to one frozen Plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from packaging.utils import canonicalize_name

from pytest_cudarepro._plan import markers
from pytest_cudarepro._plan.markers import Bug, Env, GpuNeeds, Mark, Processes, Sanitize
from pytest_cudarepro._util.errors import BadInput

_T = TypeVar("_T")


@dataclass(frozen=True)
class RankSpec:
    """The processes to run a test in. Tests with equal specs can share processes."""

    envs: tuple[Env, ...] = ((),)
    """One for each rank."""
    backend: str | None = None
    """`None` where the test is isolated but not ranked."""
    timeout: float | None = None
    reuse: bool = False
    sanitize: Sanitize | None = None
    eager: bool = False
    """Whether `process_group` connects NCCL during set-up."""
    may_die: frozenset[int] = frozenset()
    hosts: int = 1
    may_exit_with: frozenset[int] = frozenset()
    """The exit codes with which any rank of another harness may end at any time."""
    is_adopted: bool = False
    """Whether another harness's code runs in the ranks, and makes their group."""

    @property
    def has_peers(self) -> bool:
        return self.backend is not None or self.is_adopted

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.hosts

    @property
    def ranks(self) -> int:
        return len(self.envs)

    def with_variable(self, name: str, value: str) -> RankSpec:
        envs = tuple(tuple(sorted({**dict(env), name: value}.items())) for env in self.envs)
        return replace(self, envs=envs)


@dataclass(frozen=True)
class Plan:
    rank_spec: RankSpec | None = None
    gpu: GpuNeeds | None = None
    min_gpus: int = 0
    """How few GPUs will do if ranks may share them."""
    versions: tuple[tuple[str, str], ...] = ()
    bug: Bug | None = None
    control: bool = False
    fixtures: frozenset[str] = frozenset()

    @property
    def backend(self) -> str | None:
        return self.rank_spec.backend if self.rank_spec else None

    @property
    def hosts(self) -> int:
        return self.rank_spec.hosts if self.rank_spec else 1

    @property
    def libraries(self) -> list[str]:
        """The distributions besides torch whose versions matter to the test."""
        names = [*dict(self.versions), *(self.bug.named_versions if self.bug else ())]
        canonical = (canonicalize_name(each) for each in names if each not in markers.VERSION_KEYS)
        return list(dict.fromkeys(canonical))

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
    marks: Mapping[str, Sequence[Mark]],
    fixtures: Collection[str],
    *,
    backend: str | None = None,
    size: int | None = None,
    sanitize_all: Sanitize | None = None,
    rank_all: Processes | None = None,
) -> Plan:
    """`marks` has the marks of each name, the closest first.

    `backend` and `size` are the test's parameters.
    `sanitize_all` and `rank_all` are what options ask of every test that has no such marker.
    """

    def read(reader: Callable[..., _T]) -> _T | None:
        found = marks.get(reader.__name__)
        return markers.read(found[0], reader) if found else None

    ranked, isolated = read(markers.ranks) or rank_all, read(markers.cuda_isolated)
    if ranked is None and "process_group" in fixtures:
        ranked = Processes((2,), ("nccl",))
    asked = read(markers.gpu)
    if asked is None and ("gpus" in fixtures or "cuda_device" in fixtures):
        asked = GpuNeeds()
    sanitize = read(markers.sanitize) or sanitize_all

    spec = None
    if ranked or isolated or sanitize or "launch_blocking" in fixtures:
        spec = _rank_spec(ranked or Processes(), isolated or Processes(), backend, size, sanitize)
        if "launch_blocking" in fixtures:
            spec = spec.with_variable("CUDA_LAUNCH_BLOCKING", "1")
    elif asked and asked.count > 1:
        spec = RankSpec()

    gpu, min_gpus = asked, asked.count if asked else 0
    if spec and spec.backend == "nccl":
        gpu = replace(asked or GpuNeeds(), count=max(min_gpus, spec.ranks_per_host))
        min_gpus = gpu.count if gpu.nvlink or gpu.p2p else max(min_gpus, 1)

    bug, control = read(markers.repro), bool(read(markers.control))
    if bug and bug.repeat > 1 and not control:
        spec = replace(spec or RankSpec(), reuse=False)
    return Plan(
        spec,
        gpu,
        min_gpus,
        _all_versions(marks.get("versions", ())),
        # A module's `repro` mark does not make a bug of the control beside it.
        None if control else bug,
        control,
        frozenset(fixtures),
    )


def _all_versions(marks: Sequence[Mark]) -> tuple[tuple[str, str], ...]:
    """One specifier for each name, which holds where those of all the marks do."""
    specifiers: dict[str, list[str]] = {}
    for mark in marks:
        for name, specifier in markers.read(mark, markers.versions):
            if specifier not in specifiers.setdefault(name, []):
                specifiers[name].append(specifier)
    return tuple((name, ",".join(parts)) for name, parts in specifiers.items())


def _rank_spec(
    ranked: Processes,
    isolated: Processes,
    backend: str | None,
    size: int | None,
    sanitize: Sanitize | None,
) -> RankSpec:
    backend = _one_of(ranked.backends, backend, "backend", "backend") if ranked.backends else None
    common, own = dict(isolated.env) | dict(ranked.env), dict(ranked.rank_env)
    # The sanitizer gives its verdict only when the process ends.
    must_be_fresh = sanitize or ranked.may_die or ranked.hosts > 1
    return RankSpec(
        tuple(
            tuple(sorted((common | dict(own.get(rank, ()))).items()))
            for rank in range(_one_of(ranked.sizes, size, "n", "size"))
        ),
        backend,
        ranked.timeout or isolated.timeout,
        (ranked.reuse or isolated.reuse) and not must_be_fresh,
        sanitize,
        ranked.eager and backend == "nccl",
        ranked.may_die,
        ranked.hosts,
    )


def _one_of(choices: tuple[_T, ...], parameter: _T | None, argument: str, noun: str) -> _T:
    if parameter is not None and parameter in choices:
        return parameter
    if len(choices) > 1:
        raise BadInput(
            f"ranks({argument}={choices!r}): expected one {noun}, as a unittest method or a"
            " pytest.param cannot be parametrized"
        )
    return choices[0]
