"""Finding, in a rank, the case of a test that the parent has collected under some id.

An id such as `case0` can stand for another value in each process, as the values may come from a
set, whose order follows the hash seed.
"""

from __future__ import annotations

import copyreg
import io
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.protocol.messages import Case
from pytest_cudarepro._util.unpatched import ctypes, os, pickle

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_DIGESTS: pytest.StashKey[dict[str, bytes]] = pytest.StashKey()
_DEPTHS = (10, 5, 3, 1)
_MOST_PARTS = 20_000


def values_of(item: pytest.Item) -> dict[str, object]:
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


def fingerprints(values: Mapping[str, object]) -> dict[str, bytes]:
    """For each parameter, a digest that is the same for an equal value in any process."""
    return {name: _fingerprint(value) for name, value in values.items()}


def wanted_of(item: pytest.Item) -> Case | None:
    """`None` where the id leaves no doubt about the values, or a set cannot have ordered them."""
    values = values_of(item)
    # pytest numbers the values that it cannot name. Numbers have the same hash in every process.
    numbered = "|".join(map(re.escape, [*values, "<lambda>"]))
    if not re.search(rf"[-\[]({numbered})\d+[-\]]", item.name) or _are_numbers(values.values()):
        return None
    return Case(fingerprints(values), _digest_of_all_cases(item))


def matching(named: pytest.Item, items: Iterable[pytest.Item], wanted: Case | None) -> pytest.Item:
    """The case that has the wanted values, if the same cases have only come in another order here.

    Otherwise it is the case of that name. Its values are then this rank's own, as under torchrun.
    """
    if wanted is None or fingerprints(values_of(named)) == wanted.values:
        return named
    if _digest_of_all_cases(named) != wanted.all_cases:
        return named
    siblings = (other for other in items if _is_same_function(other, named))
    return next(
        (each for each in siblings if fingerprints(values_of(each)) == wanted.values), named
    )


def _are_numbers(values: Iterable[object]) -> bool:
    return all(
        _are_numbers(value) if isinstance(value, list | tuple) else isinstance(value, int | float)
        for value in values
    )


def _digest_of_all_cases(item: pytest.Item) -> bytes:
    assert item.parent is not None
    digests = item.parent.stash.setdefault(_DIGESTS, {})
    function = getattr(item, "originalname", item.name)
    if function not in digests:
        cases = sorted(repr(fingerprints(each)) for each in pytest_api.all_cases(item))
        digests[function] = blake2b(repr(cases).encode()).digest()
    return digests[function]


def _is_same_function(one: pytest.Item, other: pytest.Item) -> bool:
    names = (getattr(each, "originalname", each.name) for each in (one, other))
    return one.parent is other.parent and len(set(names)) == 1


class _TooLarge(BaseException):
    pass


def _fingerprint(value: object) -> bytes:
    with suppress(_TooLarge):
        return _Digester().digest(value, _DEPTHS[0])
    # Equal values may pickle differently, but then the rank only keeps the case of that name.
    with suppress(Exception):
        return blake2b(pickle.dumps(value)).digest()
    for depth in _DEPTHS[1:]:
        with suppress(_TooLarge):
            return _Digester().digest(value, depth)
    return _Digester().digest(value, 0)


class _Digester:
    def __init__(self) -> None:
        self._parts = 0

    def digest(self, value: object, depth: int) -> bytes:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise _TooLarge
        if value is os.environ or isinstance(value, io.TextIOWrapper):
            return b"each process has its own"
        content = b""
        with suppress(Exception):  # then its type is all that is known of it
            content = self._content(value, depth - 1)
        return blake2b(type(value).__qualname__.encode() + content, digest_size=16).digest()

    def _content(self, value: Any, depth: int) -> bytes:
        def each(values: Iterable[object]) -> list[bytes]:
            return [self.digest(part, depth) for part in values] if depth >= 0 else []

        torch = sys.modules.get("torch")
        if type(value) in _PLAIN:
            return value if type(value) is bytes else ascii(value).encode()
        if isinstance(value, type | ModuleType):
            return getattr(value, "__qualname__", value.__name__).encode()
        if isinstance(value, FunctionType):
            code, cells = value.__code__, (cell.cell_contents for cell in value.__closure__ or ())
            place = value.__qualname__, code.co_firstlineno, code.co_names, code.co_code
            constants = [part for part in code.co_consts if type(part) in _PLAIN]
            return b"".join(each([place, constants, value.__defaults__, *cells]))
        if isinstance(value, list | tuple):
            return b"".join(each(value))
        if isinstance(value, set | frozenset | dict):
            return b"".join(sorted(each(value.items() if isinstance(value, dict) else value)))
        if torch and isinstance(value, torch.Tensor):
            return f"{value.dtype}{value.shape}{value.device.type}".encode() + _bytes_of(value)
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            state = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:
            return re.sub(r"0x[0-9a-f]+", "", ascii(value)).encode()
        # Its last parts, if it has them, are iterators over the items of a container.
        parts = (
            [state]
            if isinstance(state, str)
            else [*state[:3], *(list(s or ()) for s in state[3:5])]
        )
        return b"".join(each(parts))


def _bytes_of(tensor: Any) -> bytes:
    with suppress(Exception):
        flat = tensor.detach().cpu().contiguous().view(-1)
        if flat.data_ptr():
            return ctypes.string_at(flat.data_ptr(), flat.nbytes)
    return ascii(tensor).encode()  # a sparse one, say, has no plain memory
