"""Each marker's arguments, checked and turned into frozen values."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, NoReturn, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan.names import BACKENDS, MAX_RANKS, MAX_REPEATS, PREFIX, SANITIZER_TOOLS
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import is_shareable
from pytest_cudarepro._util.text import one_line

VERSION_KEYS = ("torch", "cuda", "nccl", "driver", "linux")

Env = tuple[tuple[str, str | None], ...]
"""Variables to set, sorted by name; `None` unsets one."""

_T = TypeVar("_T")
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?([KMGT])(i?)B")
_DISTRIBUTION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_SET_FOR_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Mark:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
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
    count: int = 1
    capability: str | None = None
    memory: int | None = None
    name: str | None = None
    nvlink: bool = False
    p2p: bool = False
    compute_mode: str | None = None
    alone: bool = False

    @property
    def exclusive(self) -> bool:
        return self.count > 1 or self.memory is not None or self.alone


@dataclass(frozen=True)
class Sanitize:
    tool: str = "memcheck"
    kernels: tuple[str, ...] = ()
    exclude_kernels: tuple[str, ...] = ()
    suppressions: str | None = None
    caching: bool = False


@dataclass(frozen=True)
class Bug:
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
        fixed_in = () if isinstance(self.fixed_in, bool) else self.fixed_in
        return list(dict.fromkeys(name for name, _ in (*fixed_in, *self.introduced_in)))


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
        signature = inspect.signature(reader)
        try:
            signature.bind(*mark.args, **mark.kwargs)
        except TypeError as error:
            accepted = ", ".join(signature.parameters) or "no arguments"
            given = ", ".join([*map(_quote, mark.args), *(f"{key}=..." for key in mark.kwargs)])
            raise BadInput(f"{mark.name}({given}): {error}; it takes {accepted}") from None
        raise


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
    sizes = tuple(dict.fromkeys(_count("n", each) for each in _several("n", n)))
    count, host_count = max(sizes), _count("hosts", hosts)
    if any(size % host_count for size in sizes):
        _reject("hosts", hosts, f"a number that divides n={n}, as each host gets an equal share")
    backends = tuple(_choice("backend", each, BACKENDS) for each in _several("backend", backend))
    if rank_env is None:
        rank_env = {}
    if not isinstance(rank_env, Mapping) or not all(
        type(rank) is int and 0 <= rank < count for rank in rank_env
    ):
        _reject("rank_env", rank_env, f"a dict whose keys are ranks, from 0 to {count - 1}")
    return Processes(
        sizes,
        tuple(dict.fromkeys(backends)),
        _env("env", env, _SET_FOR_RANKS),
        tuple(
            (rank, _env("rank_env", rank_env[rank], _SET_FOR_RANKS)) for rank in sorted(rank_env)
        ),
        _seconds(timeout),
        _flag("reuse", reuse),
        _flag("eager", eager),
        _mortal_ranks(may_die, min(sizes)),
        host_count,
    )


def cuda_isolated(
    *, env: object = None, timeout: object = None, reuse: object = False
) -> Processes:
    return Processes(env=_env("env", env), timeout=_seconds(timeout), reuse=_flag("reuse", reuse))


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
    modes = ("default", "exclusive-process")
    return GpuNeeds(
        _count("count", count),
        None if capability is None else _specifier("capability", capability, ">=9.0"),
        None if memory is None else _size(memory),
        None if name is None else _regex("name", name),
        _flag("nvlink", nvlink),
        _flag("p2p", p2p),
        None if compute_mode is None else _choice("compute_mode", compute_mode, modes),
        _flag("alone", alone),
    )


def versions(**specifiers: object) -> tuple[tuple[str, str], ...]:
    """Each key is one of `VERSION_KEYS`, which come first, or the name of a distribution."""
    for name in specifiers:
        if not _DISTRIBUTION.fullmatch(name):
            raise BadInput(f"{name!r:.60}=...): expected the name of a distribution")
    names = dict.fromkeys([*VERSION_KEYS, *specifiers])
    return tuple(
        (name, _specifier(name, specifiers[name], ">=2.6"))
        for name in names
        if specifiers.get(name) is not None
    )


def sanitize(
    tool: object = "memcheck",
    *,
    kernels: object = None,
    exclude_kernels: object = None,
    suppressions: object = None,
    caching: object = False,
) -> Sanitize:
    if not isinstance(suppressions, str | PathLike | None):
        _reject("suppressions", suppressions, "the path of an XML file")
    return Sanitize(
        _choice("tool", tool, SANITIZER_TOOLS),
        _kernel_names("kernels", kernels),
        _kernel_names("exclude_kernels", exclude_kernels),
        None if suppressions is None else fspath(suppressions),
        _flag("caching", caching),
    )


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
    if _flag("rebuilt", rebuilt) and _fixed_in(fixed_in):
        _reject("fixed_in", fixed_in, "none with rebuilt=True, as no release can fix the test")
    if type(repeat) is not int or not 1 <= repeat <= MAX_REPEATS:
        _reject("repeat", repeat, f"a whole number from 1 to {MAX_REPEATS:,}")
    if hazard is not None and repeat > 1:
        _reject("repeat", repeat, "1, as a test with a hazard is never run again")
    kinds = [kind.value for kind in Kind]
    return Bug(
        _words("url", url, "the address of the bug's report"),
        tuple(Kind(_choice("expect", each, kinds)) for each in _several("expect", expect)),
        None if match is None else _regex("match", match),
        _fixed_in(fixed_in),
        _choice("cause", cause, ("confirmed", "hypothesis", "induced")),
        None if hazard is None else _words("hazard", hazard, "a sentence that says what it risks"),
        () if introduced_in is None else _releases("introduced_in", introduced_in, "a dict"),
        repeat,
        bool(rebuilt),
    )


def control() -> bool:
    return True


def _reject(argument: str, value: object, expected: str) -> NoReturn:
    raise BadInput(
        f"{argument}={_quote(value, of_variables='env' in argument)}): expected {expected}"
    )


def _quote(value: object, *, of_variables: bool = False) -> str:
    """Like `repr`, but any dict may hold variables, whose values can be secret."""
    if isinstance(value, Mapping):
        entries = (
            f"{name!r}: "
            + (
                repr(each)
                if is_shareable(str(name), str(each))
                else _quote(each, of_variables=True)
            )
            for name, each in value.items()
        )
        return f"{{{', '.join(entries)}}}"
    return "..." if of_variables and value is not None else one_line(repr(value), 400)


def _count(argument: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_RANKS:
        _reject(argument, value, f"a whole number from 1 to {MAX_RANKS}")
    return value


def _mortal_ranks(value: object, size: int) -> frozenset[int]:
    listed: Any = value if isinstance(value, tuple | list | set | frozenset | range) else [value]
    if not all(type(rank) is int and 0 <= rank < size for rank in listed):
        _reject("may_die", value, f"a tuple of ranks, from 0 to {size - 1}")
    if len(set(listed)) == size:
        _reject("may_die", value, "at least one rank to be left out, which decides the outcome")
    return frozenset(listed)


def _flag(argument: str, value: object) -> bool:
    if not isinstance(value, bool | None):
        _reject(argument, value, "True or False")
    return bool(value)


def _words(argument: str, value: object, expected: str) -> str:
    if not isinstance(value, str) or not value.strip():
        _reject(argument, value, expected)
    return value


def _choice(argument: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        _reject(argument, value, f"one of {', '.join(choices)}")
    return value


def _several(argument: str, value: object) -> Sequence[object]:
    values = value if isinstance(value, tuple | list) else [value]
    if not values:
        _reject(argument, value, "at least one value")
    return values


def _kernel_names(argument: str, value: object) -> tuple[str, ...]:
    if value is None:
        return ()
    return tuple(
        _words(argument, name, "part of a kernel's name") for name in _several(argument, value)
    )


def _seconds(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e300:
        _reject("timeout", value, "a positive number of seconds")
    return float(value)


def _env(argument: str, value: object, reserved: Sequence[str] = ()) -> Env:
    if value is None:
        return ()
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str)
        and re.fullmatch(r"[^=\0]+", name)
        and (setting is None or (isinstance(setting, str) and "\0" not in setting))
        for name, setting in value.items()
    ):
        _reject(argument, value, "a dict from variable names to strings (None unsets one)")
    if clashes := [name for name in reserved if name in value]:
        _reject(argument, value, f"no {', '.join(clashes)}, which the plugin sets for each rank")
    return tuple(sorted(value.items()))


def _regex(argument: str, value: object) -> str:
    pattern = _words(argument, value, "a regular expression, as a string")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        _reject(argument, value, f"a regular expression ({error})")
    return pattern


def _specifier(argument: str, value: object, example: str) -> str:
    expected = f'a version specifier such as "{example}"'
    text = _words(argument, value, expected)
    try:
        if not SpecifierSet(text):
            _reject(argument, value, expected)
    except InvalidSpecifier:
        _reject(argument, value, expected)
    return text


def _size(value: object) -> int:
    size = _SIZE.fullmatch(value) if isinstance(value, str) else None
    if not size:
        _reject("memory", value, 'a size such as "40GiB"')
    return int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1))


def _fixed_in(value: object) -> bool | tuple[tuple[str, str], ...]:
    if isinstance(value, bool | None):
        return bool(value)
    return _releases("fixed_in", value, "True, or a dict")


def _releases(argument: str, value: object, expected: str) -> tuple[tuple[str, str], ...]:
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and name and isinstance(version, str) and re.match(r"\d", version)
        for name, version in value.items()
    ):
        _reject(argument, value, expected + ' such as {"torch": "2.13"}')
    return tuple(sorted(value.items()))
