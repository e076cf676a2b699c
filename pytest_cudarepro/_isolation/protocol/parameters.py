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
_FULL_DEPTH = 10
_LESSER_DEPTHS = (5, 3, 1)
"""How deep to look into a value that has too many parts, and cannot be pickled either."""
_MOST_PARTS = 20_000


def values_of(item: pytest.Item) -> dict[str, object]:
    """The parameters of a test, by their names."""
    callspec = getattr(item, "callspec", None)
    return dict(getattr(callspec, "params", {}))


def fingerprints(values: Mapping[str, object]) -> dict[str, bytes]:
    """For each parameter, a digest that is the same for an equal value in any process."""
    return {name: _fingerprint(value) for name, value in values.items()}


def wanted_of(item: pytest.Item) -> Case | None:
    """What a rank needs in order to find the case that the parent has under this id.

    `None` where the id leaves no doubt about the values, or a set cannot have ordered them.
    """
    values = values_of(item)
    # pytest numbers the values that it cannot name, as in `test_x[case0]`.
    names = "|".join(map(re.escape, [*values, "<lambda>"]))
    if not re.search(rf"[-\[]({names})\d+[-\]]", item.name):
        return None
    if _are_numbers(values.values()):  # they have the same hash in every process
        return None
    return Case(values=fingerprints(values), all_cases=_digest_of_all_cases(item))


def matching(named: pytest.Item, items: Iterable[pytest.Item], wanted: Case | None) -> pytest.Item:
    """The case that has the wanted values, if the same cases have only come in another order here.

    Otherwise it is the case of that name. Its values are then this rank's own, as under torchrun.
    """
    if wanted is None or fingerprints(values_of(named)) == wanted.values:
        return named
    if _digest_of_all_cases(named) != wanted.all_cases:
        return named
    for item in items:
        if _is_same_function(item, named) and fingerprints(values_of(item)) == wanted.values:
            return item
    return named


def _are_numbers(values: Iterable[object]) -> bool:
    """Whether each value is a number, or a list or tuple of such values."""
    for value in values:
        if isinstance(value, list | tuple):
            if not _are_numbers(value):
                return False
        elif not isinstance(value, int | float):
            return False
    return True


def _digest_of_all_cases(item: pytest.Item) -> bytes:
    """A digest of the values of every case of the test's function, whatever their order."""
    assert item.parent is not None
    digests = item.parent.stash.setdefault(_DIGESTS, {})
    function = _function_name(item)
    if function not in digests:
        cases = sorted(repr(fingerprints(values)) for values in pytest_api.all_cases(item))
        digests[function] = blake2b(repr(cases).encode()).digest()
    return digests[function]


def _is_same_function(one: pytest.Item, other: pytest.Item) -> bool:
    return one.parent is other.parent and _function_name(one) == _function_name(other)


def _function_name(item: pytest.Item) -> str:
    return getattr(item, "originalname", item.name)


class _TooLarge(BaseException):
    """A value has too many parts. It is no `Exception`, as the digester suppresses those."""


def _fingerprint(value: object) -> bytes:
    with suppress(_TooLarge):
        return _Digester().digest(value, _FULL_DEPTH)
    # Equal values may pickle differently, but then the rank only keeps the case of that name.
    with suppress(Exception):
        return blake2b(pickle.dumps(value)).digest()
    for depth in _LESSER_DEPTHS:
        with suppress(_TooLarge):
            return _Digester().digest(value, depth)
    return _Digester().digest(value, 0)


class _Digester:
    """A walk through one value, whose digest depends neither on addresses nor on the hash seed.

    It looks `depth` levels into the value, and raises `_TooLarge` once it has seen too many parts.
    """

    def __init__(self) -> None:
        self._parts_seen = 0

    def digest(self, value: object, depth: int) -> bytes:
        self._parts_seen += 1
        if self._parts_seen > _MOST_PARTS:
            raise _TooLarge
        if value is os.environ or isinstance(value, io.TextIOWrapper):
            return b"each process has its own"
        content = b""
        with suppress(Exception):  # then its type is all that is known of it
            content = self._content(value, depth - 1)
        return blake2b(type(value).__qualname__.encode() + content, digest_size=16).digest()

    def _content(self, value: Any, depth: int) -> bytes:
        if type(value) is bytes:
            return value
        if type(value) in _PLAIN:
            return ascii(value).encode()
        if isinstance(value, type | ModuleType):
            return getattr(value, "__qualname__", value.__name__).encode()
        if isinstance(value, FunctionType):
            return b"".join(self._digests(_parts_of_function(value), depth))
        if isinstance(value, list | tuple):
            return b"".join(self._digests(value, depth))
        if isinstance(value, dict):
            return b"".join(sorted(self._digests(value.items(), depth)))
        if isinstance(value, set | frozenset):
            return b"".join(sorted(self._digests(value, depth)))
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return f"{value.dtype}{value.shape}{value.device.type}".encode() + _bytes_of(value)
        try:
            reduced = _reduce(value)
        except Exception:
            without_addresses = re.sub(r"0x[0-9a-f]+", "", ascii(value))
            return without_addresses.encode()
        return b"".join(self._digests(_parts_of_reduced(reduced), depth))

    def _digests(self, parts: Iterable[object], depth: int) -> list[bytes]:
        if depth < 0:
            return []
        return [self.digest(part, depth) for part in parts]


def _parts_of_function(function: FunctionType) -> list[object]:
    code = function.__code__
    definition = function.__qualname__, code.co_firstlineno, code.co_names, code.co_code
    constants = [constant for constant in code.co_consts if type(constant) in _PLAIN]
    parts: list[object] = [definition, constants, function.__defaults__]
    if function.__closure__:
        parts += [cell.cell_contents for cell in function.__closure__]
    return parts


def _reduce(value: object) -> Any:
    """What pickle would save of an object."""
    if reduce := copyreg.dispatch_table.get(type(value)):
        return reduce(value)
    return value.__reduce_ex__(4)


def _parts_of_reduced(reduced: Any) -> list[object]:
    if isinstance(reduced, str):  # the name of a global
        return [reduced]
    # A callable, its arguments and the state may be followed by iterators over a container's items.
    parts = list(reduced[:3])
    for items in reduced[3:5]:
        if items:
            parts.append(list(items))
        else:
            parts.append([])
    return parts


def _bytes_of(tensor: Any) -> bytes:
    with suppress(Exception):
        flat = tensor.detach().cpu().contiguous().view(-1)
        if flat.data_ptr():
            return ctypes.string_at(flat.data_ptr(), flat.nbytes)
    return ascii(tensor).encode()  # a sparse one, say, has no plain memory
