"""Each marker's arguments, checked and turned into frozen values."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, NoReturn, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._names import SANITIZER_TOOLS

MAX_RANKS = 64
BACKENDS = ("nccl", "gloo")
VERSION_KEYS = ("torch", "cuda", "nccl", "driver", "linux")

Env = tuple[tuple[str, str | None], ...]
"""Variables to set, sorted by name; `None` unsets one."""

_T = TypeVar("_T")
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([KMGT])(i?)B")
_SET_FOR_RANKS = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Mark:
    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Processes:
    """What `ranks` and `cuda_isolated` ask for. The latter has no backends."""

    count: int = 1
    backends: tuple[str, ...] = ()
    env: Env = ()
    rank_env: tuple[tuple[int, Env], ...] = ()
    timeout: float | None = None
    reuse: bool = False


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


def read(mark: Mark, reader: Callable[..., _T]) -> _T:
    """Call one of the readers below with a mark's arguments."""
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
            given = ", ".join([*map(repr, mark.args), *(f"{key}=..." for key in mark.kwargs)])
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
) -> Processes:
    count = _count("n", n)
    backends = tuple(_choice("backend", each, BACKENDS) for each in _several("backend", backend))
    if rank_env is None:
        rank_env = {}
    if not isinstance(rank_env, Mapping) or not all(
        type(rank) is int and 0 <= rank < count for rank in rank_env
    ):
        _reject("rank_env", rank_env, f"a dict whose keys are ranks, from 0 to {count - 1}")
    return Processes(
        count,
        tuple(dict.fromkeys(backends)),
        _env("env", env, _SET_FOR_RANKS),
        tuple(
            (rank, _env("rank_env", rank_env[rank], _SET_FOR_RANKS)) for rank in sorted(rank_env)
        ),
        _seconds(timeout),
        _flag("reuse", reuse),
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


def versions(
    *,
    torch: object = None,
    cuda: object = None,
    nccl: object = None,
    driver: object = None,
    linux: object = None,
) -> tuple[tuple[str, str], ...]:
    given = zip(VERSION_KEYS, (torch, cuda, nccl, driver, linux), strict=True)
    return tuple((key, _specifier(key, text, ">=2.6")) for key, text in given if text is not None)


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
) -> Bug:
    kinds = [kind.value for kind in Kind]
    return Bug(
        _words("url", url, "the address of the bug's report"),
        tuple(Kind(_choice("expect", each, kinds)) for each in _several("expect", expect)),
        None if match is None else _regex("match", match),
        _fixed_in(fixed_in),
        _choice("cause", cause, ("confirmed", "hypothesis", "induced")),
        None if hazard is None else _words("hazard", hazard, "a sentence that says what it risks"),
    )


def control() -> bool:
    return True


def _reject(argument: str, value: object, expected: str) -> NoReturn:
    raise BadInput(f"{argument}={value!r}): expected {expected}")


def _count(argument: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_RANKS:
        _reject(argument, value, f"a whole number from 1 to {MAX_RANKS}")
    return value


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
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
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
    except re.error as error:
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
    if not isinstance(value, Mapping) or not all(
        isinstance(name, str) and name and isinstance(version, str) and re.match(r"\d", version)
        for name, version in value.items()
    ):
        _reject("fixed_in", value, 'True, or a dict such as {"torch": "2.13"}')
    return tuple(sorted(value.items()))
