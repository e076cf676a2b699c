"""Each marker's arguments, checked and turned into frozen values.

A marker has one reader here, a function with the marker's name and signature.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from os import PathLike, fspath
from typing import Any, TypeVar

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._facts.sanitizers import OWN_TOOLS, OwnTools
from pytest_cudarepro._plan import arguments, tools
from pytest_cudarepro._plan.arguments import Env as Env
from pytest_cudarepro._plan.arguments import reject
from pytest_cudarepro._plan.names import BACKENDS, MAX_REPEATS, PREFIX
from pytest_cudarepro._util.errors import BadInput

VERSION_KEYS = ("torch", "cuda", "nccl", "driver", "linux")

_T = TypeVar("_T")
_DISTRIBUTION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_SET_FOR_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_COMPUTE_MODES = ("default", "exclusive-process")
_CAUSES = ("confirmed", "hypothesis", "induced")


@dataclass(frozen=True)
class Mark:
    """One use of a marker, taken from pytest or from a file's source."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Processes:
    """What `ranks` and `cuda_isolated` ask for. The latter has no backends."""

    sizes: tuple[int, ...] = (1,)
    backends: tuple[str, ...] = ()
    env: Env = ()
    rank_env: tuple[tuple[int, Env], ...] = ()
    timeout: float | None = None
    reuse: bool = False
    eager: bool = False
    may_die: frozenset[int] = frozenset()
    hosts: int = 1


@dataclass(frozen=True)
class GpuNeeds:
    """What `gpu` asks for."""

    count: int = 1
    _: KW_ONLY
    capability: str | None = None
    memory: int | None = None
    name: str | None = None
    nvlink: bool = False
    p2p: bool = False
    compute_mode: str | None = None
    alone: bool = False

    @property
    def exclusive(self) -> bool:
        """Whether no other test may use the GPUs meanwhile."""
        return self.count > 1 or self.memory is not None or self.alone


@dataclass(frozen=True)
class Sanitize:
    """What `sanitize` asks of compute-sanitizer."""

    tool: str = "memcheck"
    _: KW_ONLY
    kernels: tuple[str, ...] = ()
    exclude_kernels: tuple[str, ...] = ()
    suppressions: str | None = None
    caching: bool = False


@dataclass(frozen=True, kw_only=True)
class Sanitizers:
    """All that `sanitize`, or the option of that name, asks for."""

    compute: Sanitize | None = None
    own: OwnTools | None = None

    def joined(self, other: Sanitizers) -> Sanitizers:
        """compute-sanitizer runs only one tool, so there this one's choice stands."""
        own = self.own or other.own
        if self.own and other.own:
            both = (*self.own.tools, *other.own.tools)
            own = OwnTools(
                tools=tuple(name for name in OWN_TOOLS if name in both),
                ignore=(*self.own.ignore, *other.own.ignore),
            )
        return Sanitizers(compute=self.compute or other.compute, own=own)


@dataclass(frozen=True, kw_only=True)
class Bug:
    """What `repro` says of a known bug."""

    url: str
    expect: tuple[Kind, ...]
    match: str | None = None
    fixed_in: bool | tuple[tuple[str, str], ...] = False
    cause: str = "confirmed"
    hazard: str | None = None
    introduced_in: tuple[tuple[str, str], ...] = ()
    repeat: int = 1
    rebuilt: bool = False

    @property
    def named_versions(self) -> list[str]:
        """The names in `fixed_in` and `introduced_in`."""
        releases = self.introduced_in
        if not isinstance(self.fixed_in, bool):
            releases = self.fixed_in + releases
        return list(dict(releases))


def read(mark: Mark, reader: Callable[..., _T]) -> _T:
    """Call one of the readers below with a mark's arguments."""
    try:
        return _call(reader, mark)
    except BadInput as error:
        if mark.name.startswith(PREFIX):
            raise
        # Nothing tells a project's unregistered marker of this name from a wrong use of ours.
        raise BadInput(
            f"{error}. If {mark.name} is this project's own marker, register it in the ini file"
            f' ("markers = {mark.name}: what it means"), and cudarepro will leave it alone'
        ) from None


def _call(reader: Callable[..., _T], mark: Mark) -> _T:
    try:
        return reader(*mark.args, **mark.kwargs)
    except BadInput as error:
        raise BadInput(f"{mark.name}({error}") from None
    except TypeError:
        _check_signature(reader, mark)
        raise


def _check_signature(reader: Callable[..., object], mark: Mark) -> None:
    signature = inspect.signature(reader)
    try:
        signature.bind(*mark.args, **mark.kwargs)
    except TypeError as error:
        given = [arguments.quote(value) for value in mark.args]
        given += [f"{keyword}=..." for keyword in mark.kwargs]
        accepted = ", ".join(signature.parameters) or "no arguments"
        raise BadInput(f"{mark.name}({', '.join(given)}): {error}; it takes {accepted}") from None


def ranks(
    n: object,
    *,
    backend: object = "nccl",
    env: object = None,
    rank_env: object = None,
    timeout: object = None,
    reuse: object = False,
    eager: object = False,
    may_die: object = (),
    hosts: object = 1,
) -> Processes:
    sizes = [arguments.count("n", size) for size in arguments.several("n", n)]
    host_count = arguments.count("hosts", hosts)
    if any(size % host_count != 0 for size in sizes):
        reject("hosts", hosts, f"a number that divides n={n}, as each host gets an equal share")
    backends = []
    for name in arguments.several("backend", backend):
        backends.append(arguments.choice("backend", name, BACKENDS))
    return Processes(
        sizes=tuple(dict.fromkeys(sizes)),
        backends=tuple(dict.fromkeys(backends)),
        env=arguments.env("env", env, _SET_FOR_RANKS),
        rank_env=_rank_env(rank_env, max(sizes)),
        timeout=arguments.seconds("timeout", timeout),
        reuse=arguments.flag("reuse", reuse),
        eager=arguments.flag("eager", eager),
        may_die=_may_die(may_die, min(sizes)),
        hosts=host_count,
    )


def _rank_env(value: object, size: int) -> tuple[tuple[int, Env], ...]:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not arguments.are_ranks(value, size):
        reject("rank_env", value, f"a dict whose keys are ranks, from 0 to {size - 1}")
    envs = []
    for rank in sorted(value):
        envs.append((rank, arguments.env("rank_env", value[rank], _SET_FOR_RANKS)))
    return tuple(envs)


def _may_die(value: object, size: int) -> frozenset[int]:
    listed: Collection[Any] = [value]
    if isinstance(value, tuple | list | set | frozenset | range):
        listed = value
    if not arguments.are_ranks(listed, size):
        reject("may_die", value, f"a tuple of ranks, from 0 to {size - 1}")
    if len(set(listed)) == size:
        reject("may_die", value, "at least one rank to be left out, which decides the outcome")
    return frozenset(listed)


def cuda_isolated(
    *, env: object = None, timeout: object = None, reuse: object = False
) -> Processes:
    return Processes(
        env=arguments.env("env", env),
        timeout=arguments.seconds("timeout", timeout),
        reuse=arguments.flag("reuse", reuse),
    )


def gpu(
    count: object = 1,
    *,
    capability: object = None,
    memory: object = None,
    name: object = None,
    nvlink: object = False,
    p2p: object = False,
    compute_mode: object = None,
    alone: object = False,
) -> GpuNeeds:
    return GpuNeeds(
        count=arguments.count("count", count),
        capability=_if_given(arguments.specifier, "capability", capability, ">=9.0"),
        memory=_if_given(arguments.size, "memory", memory),
        name=_if_given(arguments.regex, "name", name),
        nvlink=arguments.flag("nvlink", nvlink),
        p2p=arguments.flag("p2p", p2p),
        compute_mode=_if_given(arguments.choice, "compute_mode", compute_mode, _COMPUTE_MODES),
        alone=arguments.flag("alone", alone),
    )


def _if_given(check: Callable[..., _T], argument: str, value: object, *more: object) -> _T | None:
    if value is None:
        return None
    return check(argument, value, *more)


def versions(**specifiers: object) -> tuple[tuple[str, str], ...]:
    """Each key is one of `VERSION_KEYS`, which come first, or the name of a distribution."""
    for name in specifiers:
        if not _DISTRIBUTION.fullmatch(name):
            raise BadInput(f"{name!r:.60}=...): expected the name of a distribution")
    checked = []
    for name in dict.fromkeys([*VERSION_KEYS, *specifiers]):
        if specifiers.get(name) is not None:
            checked.append((name, arguments.specifier(name, specifiers[name], ">=2.6")))
    return tuple(checked)


def sanitize(
    tool: object = "memcheck",
    *,
    ignore: object = (),
    kernels: object = None,
    exclude_kernels: object = None,
    suppressions: object = None,
    caching: object = False,
) -> Sanitizers:
    given = arguments.several("tool", tool)
    try:
        chosen = tools.read(given)
    except BadInput as expected:
        reject("tool", tool, str(expected))
    if isinstance(suppressions, PathLike):
        suppressions = fspath(suppressions)
    if not isinstance(suppressions, str | None):
        reject("suppressions", suppressions, "the path of an XML file")
    compute = Sanitize(
        tool=chosen.of_compute_sanitizer or "memcheck",
        kernels=_kernel_names("kernels", kernels),
        exclude_kernels=_kernel_names("exclude_kernels", exclude_kernels),
        suppressions=suppressions,
        caching=arguments.flag("caching", caching),
    )
    own = OwnTools(tools=chosen.own, ignore=_patterns(ignore))
    if own.ignore and not own.tools:
        reject("tool", tool, f"one of {', '.join(OWN_TOOLS)} too, as ignore is only for those")
    if chosen.of_compute_sanitizer is None and compute != Sanitize():
        reject("tool", tool, "a tool of compute-sanitizer too, as the other arguments are for that")
    return Sanitizers(
        compute=compute if chosen.of_compute_sanitizer else None, own=own if own.tools else None
    )


def _patterns(value: object) -> tuple[str, ...]:
    if value is None or value in ((), []):
        return ()
    patterns = []
    for pattern in arguments.several("ignore", value):
        text = fspath(pattern) if isinstance(pattern, PathLike) else pattern
        patterns.append(arguments.words("ignore", text, 'a pattern of paths, such as "*/trl/*"'))
    return tuple(patterns)


def _kernel_names(argument: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    names = arguments.several(argument, value)
    return tuple(arguments.words(argument, name, "part of a kernel's name") for name in names)


def repro(
    url: object,
    *,
    expect: object,
    match: object = None,
    fixed_in: object = None,
    cause: object = "confirmed",
    hazard: object = None,
    introduced_in: object = None,
    repeat: object = 1,
    rebuilt: object = False,
) -> Bug:
    first_releases: tuple[tuple[str, str], ...] = ()
    if introduced_in is not None:
        first_releases = arguments.releases("introduced_in", introduced_in, "a dict")
    bug = Bug(
        url=arguments.words("url", url, "the address of the bug's report"),
        expect=_kinds(expect),
        match=_if_given(arguments.regex, "match", match),
        fixed_in=_fixed_in(fixed_in),
        cause=arguments.choice("cause", cause, _CAUSES),
        hazard=_if_given(arguments.words, "hazard", hazard, "a sentence that says what it risks"),
        introduced_in=first_releases,
        repeat=arguments.count("repeat", repeat, MAX_REPEATS),
        rebuilt=arguments.flag("rebuilt", rebuilt),
    )
    if bug.rebuilt and bug.fixed_in:
        reject("fixed_in", fixed_in, "none with rebuilt=True, as no release can fix the test")
    if bug.hazard and bug.repeat > 1:
        reject("repeat", repeat, "1, as a test with a hazard is never run again")
    return bug


def _kinds(value: object) -> tuple[Kind, ...]:
    if value is None:  # a scaffold leaves it to be filled in
        return ()
    known = sorted(kind.value for kind in Kind)
    names = arguments.several("expect", value)
    return tuple(Kind(arguments.choice("expect", name, known)) for name in names)


def _fixed_in(value: object) -> bool | tuple[tuple[str, str], ...]:
    if isinstance(value, bool | None):
        return bool(value)
    return arguments.releases("fixed_in", value, "True, or a dict")


def control() -> bool:
    return True
