"""From a test's markers and fixtures to one frozen Plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeVar

from packaging.utils import canonicalize_name

from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._plan import markers
from pytest_cudarepro._plan.markers import Bug, Env, GpuNeeds, Mark, Processes, Sanitize, Sanitizers
from pytest_cudarepro._util.errors import BadInput

_T = TypeVar("_T")


@dataclass(frozen=True)
class RankSpec:
    """The processes to run a test in. Tests with equal specs can share processes."""

    envs: tuple[Env, ...] = ((),)
    """The variables of each rank."""
    _: KW_ONLY
    backend: str | None = None
    """`None` where the test is isolated but not ranked."""
    timeout: float | None = None
    reuse: bool = False
    sanitize: Sanitize | None = None
    own_tools: OwnTools | None = None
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
        envs = tuple(_joined(env, ((name, value),)) for env in self.envs)
        return replace(self, envs=envs)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that one test asks of the plugin."""

    rank_spec: RankSpec | None = None
    """It is `None` where the test asks for no process of its own."""
    gpu: GpuNeeds | None = None
    min_gpus: int = 0
    """How few GPUs will do if ranks may share them."""
    versions: tuple[tuple[str, str], ...] = ()
    bug: Bug | None = None
    control: bool = False
    fixtures: frozenset[str] = frozenset()

    @property
    def backend(self) -> str | None:
        if self.rank_spec is None:
            return None
        return self.rank_spec.backend

    @property
    def hosts(self) -> int:
        if self.rank_spec is None:
            return 1
        return self.rank_spec.hosts

    @property
    def libraries(self) -> list[str]:
        """The distributions besides torch whose versions matter to the test."""
        names = [name for name, _ in self.versions]
        if self.bug:
            names += self.bug.named_versions
        libraries = [canonicalize_name(name) for name in names if name not in markers.VERSION_KEYS]
        return list(dict.fromkeys(libraries))

    @property
    def automatic_markers(self) -> list[str]:
        names = []
        if self.backend:
            names.append(self.backend)
        if self.gpu:
            names.append("gpu")
        return names

    @property
    def needs_cuda_build(self) -> bool:
        """Whether torch must be built for CUDA.

        A bare `gpu` marker does not say so, as such a test may use the GPU without torch.
        """
        if self.gpu is None:
            return False
        in_catalogue = self.bug is not None or self.control
        return in_catalogue or self.backend == "nccl" or "cuda_device" in self.fixtures


def make_plan(
    marks: Mapping[str, Sequence[Mark]],
    fixtures: Collection[str],
    *,
    backend: str | None = None,
    size: int | None = None,
    sanitize_all: Sanitizers | None = None,
    ignore_all: tuple[str, ...] = (),
    rank_all: Processes | None = None,
    isolate_all: Processes | None = None,
) -> Plan:
    """Plan a test. `marks` has its marks of each name, the closest first.

    `backend` and `size` are the test's parameters.
    `rank_all` and `isolate_all` are what options ask of every test that has no such marker.
    `sanitize_all` and `ignore_all` are added to what a marker asks for.
    """

    def read(reader: Callable[..., _T], default: _T | None = None) -> _T | None:
        found = marks.get(reader.__name__)
        if not found:
            return default
        return markers.read(found[0], reader)

    ranked = read(markers.ranks, default=rank_all)
    if ranked is None and "process_group" in fixtures:
        ranked = Processes(sizes=(2,), backends=("nccl",))
    isolated = read(markers.cuda_isolated)
    if ranked is None and isolated is None:
        isolated = isolate_all
    asked = read(markers.gpu)
    if asked is None and ("gpus" in fixtures or "cuda_device" in fixtures):
        asked = GpuNeeds()
    sanitize = _sanitizers(read(markers.sanitize), sanitize_all, ignore_all)

    spec = None
    if ranked or isolated or sanitize or "launch_blocking" in fixtures or "job" in fixtures:
        spec = _rank_spec(ranked or Processes(), isolated or Processes(), backend, size, sanitize)
        if "launch_blocking" in fixtures:
            spec = spec.with_variable("CUDA_LAUNCH_BLOCKING", "1")
    elif asked and asked.count > 1:
        spec = RankSpec()

    bug = read(markers.repro)
    control = bool(read(markers.control))
    if control:
        bug = None  # A module's `repro` mark does not make a bug of the control beside it.
    if bug and bug.repeat > 1:
        # Each repeat needs fresh ranks.
        if spec is None:
            spec = RankSpec()
        spec = replace(spec, reuse=False)

    gpu, min_gpus = _gpu_needs(asked, spec)
    return Plan(
        rank_spec=spec,
        gpu=gpu,
        min_gpus=min_gpus,
        versions=_all_versions(marks.get("versions", ())),
        bug=bug,
        control=control,
        fixtures=frozenset(fixtures),
    )


def _sanitizers(
    marked: Sanitizers | None, for_all: Sanitizers | None, ignore: tuple[str, ...]
) -> Sanitizers | None:
    if marked is None and for_all is None:
        return None
    asked = (marked or Sanitizers()).joined(for_all or Sanitizers())
    if asked.own:
        return asked.joined(Sanitizers(own=OwnTools(tools=(), ignore=ignore)))
    return asked


def _gpu_needs(asked: GpuNeeds | None, spec: RankSpec | None) -> tuple[GpuNeeds | None, int]:
    """The GPUs that a test needs, and how few will do if its ranks may share them."""
    if spec is None or spec.backend != "nccl":
        if asked is None:
            return None, 0
        return asked, asked.count
    if asked is None:
        asked = GpuNeeds()
    needs = replace(asked, count=max(asked.count, spec.ranks_per_host))
    if needs.nvlink or needs.p2p:  # Ranks on one GPU would not use the link.
        return needs, needs.count
    return needs, asked.count


def _all_versions(marks: Sequence[Mark]) -> tuple[tuple[str, str], ...]:
    """One specifier for each name, which holds where those of all the marks do."""
    specifiers: dict[str, list[str]] = {}
    for mark in marks:
        for name, specifier in markers.read(mark, markers.versions):
            parts = specifiers.setdefault(name, [])
            if specifier not in parts:
                parts.append(specifier)
    return tuple((name, ",".join(parts)) for name, parts in specifiers.items())


def _rank_spec(
    ranked: Processes,
    isolated: Processes,
    backend_parameter: str | None,
    size_parameter: int | None,
    sanitizers: Sanitizers | None,
) -> RankSpec:
    sanitizers = sanitizers or Sanitizers()
    backend = None
    if ranked.backends:
        backend = _one_of(ranked.backends, backend_parameter, "backend", "backend")
    size = _one_of(ranked.sizes, size_parameter, "n", "size")
    own_env = dict(ranked.rank_env)
    envs = [_joined(isolated.env, ranked.env, own_env.get(rank, ())) for rank in range(size)]
    timeout = ranked.timeout
    if timeout is None:
        timeout = isolated.timeout
    # compute-sanitizer gives its verdict only when the process ends.
    must_be_fresh = sanitizers.compute is not None or bool(ranked.may_die) or ranked.hosts > 1
    return RankSpec(
        envs=tuple(envs),
        backend=backend,
        timeout=timeout,
        reuse=(ranked.reuse or isolated.reuse) and not must_be_fresh,
        sanitize=sanitizers.compute,
        own_tools=sanitizers.own,
        eager=ranked.eager and backend == "nccl",
        may_die=ranked.may_die,
        hosts=ranked.hosts,
    )


def _joined(*envs: Env) -> Env:
    """The variables of them all. A later value overrides an earlier one."""
    variables: dict[str, str | None] = {}
    for env in envs:
        variables.update(env)
    return tuple(sorted(variables.items()))


def _one_of(choices: tuple[_T, ...], parameter: _T | None, argument: str, noun: str) -> _T:
    """The choice that the test's parameter names, or else the only one."""
    if parameter is not None and parameter in choices:
        return parameter
    if len(choices) > 1:
        raise BadInput(
            f"ranks({argument}={choices!r}): expected one {noun}, as a unittest method or a"
            " pytest.param cannot be parametrized"
        )
    return choices[0]
