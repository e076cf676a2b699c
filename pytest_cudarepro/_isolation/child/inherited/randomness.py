"""Giving each fork its own random numbers, wherever the user's code has not chosen a seed."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, Protocol

import pytest

from pytest_cudarepro._compat import python_api
from pytest_cudarepro._util.seeds import number_from
from pytest_cudarepro._util.unpatched import gc

_MOST_DRAWS = 2**20
"""A generator that has gone further than this during an import is taken for seeded."""
_DRAWS_TO_COMPARE = 4
"""Two generators that agree in this many draws are taken to be in the same state."""


class _Generator(Protocol):
    """One interface to the generators of Python, numpy and torch.

    The name of each class goes into the seed of its global generator, so renaming one changes the
    numbers that a given seed of the run leads to.
    """

    def seed(self, number: int) -> None: ...

    def copy(self) -> _Generator: ...

    def peek(self, draws: int) -> bytes:
        """Its next output, without using that up."""


class _Python:
    """A `random.Random`."""

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator

    def seed(self, number: int) -> None:
        self._generator.setstate(random.Random(number).getstate())

    def copy(self) -> _Python:
        other = random.Random(0)
        other.setstate(random.Random.getstate(self._generator))
        return _Python(other)

    def peek(self, draws: int) -> bytes:
        return self.copy()._generator.randbytes(4 * draws)


class _Numpy:
    """A `BitGenerator` of numpy."""

    def __init__(self, bits: Any) -> None:
        self._bits = bits

    def seed(self, number: int) -> None:
        self._bits.state = type(self._bits)(number).state

    def copy(self) -> _Numpy:
        return _Numpy(copy.deepcopy(self._bits))

    def peek(self, draws: int) -> bytes:
        return bytes(self.copy()._bits.random_raw(draws))


class _NumpyGlobal(_Numpy):
    """The generator behind the functions of `numpy.random`."""

    def seed(self, number: int) -> None:
        sys.modules["numpy.random"].seed([number % 2**32, number >> 96])


class _Torch:
    """A `torch.Generator`. It tells its seed, which stands for its output here."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def seed(self, number: int) -> None:
        self._generator.manual_seed(number % 2**63)

    def copy(self) -> _Torch:
        other = type(self._generator)()
        other.manual_seed(self._generator.initial_seed())
        return _Torch(other)

    def peek(self, draws: int) -> bytes:
        return int(self._generator.initial_seed()).to_bytes(8, "big")


class Generators:
    """The unseeded generators of this process: the global ones, and those made on import.

    A template makes this with the global generators. It and its collector import within
    `watching_imports`, which drops each generator that an import has seeded, and adds each that an
    import has made without a seed. A rank then calls `reseed`, which changes only those.
    """

    def __init__(self) -> None:
        self._global: list[_Generator] = [_Python(python_api.global_generator())]
        if torch := sys.modules.get("torch"):
            self._global.append(_Torch(torch.default_generator))
        if numpy := sys.modules.get("numpy.random"):
            # numpy has no public name for its global `RandomState`.
            self._global.append(_NumpyGlobal(numpy.mtrand._rand._bit_generator))
        self._made: list[_Generator] = []
        self._python_state = random.getstate()

    def reseed(self, seed: str) -> None:
        random.setstate(self._python_state)  # Python reseeds this one in a fork, seeded or not
        for generator in self._global:
            generator.seed(number_from(seed, type(generator).__name__))
        for generator in self._made:  # copies of one generator stay equal
            generator.seed(number_from(seed, generator.peek(_DRAWS_TO_COMPARE)))

    @contextmanager
    def watching_imports(self, seed: str) -> Iterator[None]:
        """Find the generators that are unseeded after the imports: only draws have moved them."""
        self.reseed(seed)
        starts = {generator: generator.copy() for generator in [*self._global, *self._made]}
        with seeding_new_generators(seed) as made:
            yield
        starts |= made
        unseeded = [generator for generator in starts if _follows(generator, starts[generator])]
        # A copy of an unseeded generator is unseeded too, and is known by its next output.
        unseeded_outputs = {generator.peek(_DRAWS_TO_COMPARE) for generator in unseeded}
        self._made = []
        for generator in starts:
            if generator in self._global:
                continue
            if generator.peek(_DRAWS_TO_COMPARE) in unseeded_outputs:
                self._made.append(generator)
        self._global = [generator for generator in unseeded if generator in self._global]
        self._python_state = random.getstate()


def _follows(generator: _Generator, start: _Generator) -> bool:
    """Whether drawing from `start` leads to the state that `generator` is in."""
    upcoming = generator.peek(_DRAWS_TO_COMPARE)
    if upcoming == start.peek(_DRAWS_TO_COMPARE):  # the usual case, which needs no long search
        return True
    return upcoming in start.peek(_MOST_DRAWS)


@contextmanager
def seeding_new_generators(seed: str) -> Iterator[dict[_Generator, _Generator]]:
    """Stand in for the system's entropy, so that `seed` decides each new generator's numbers.

    Once the block has ended, the dictionary has each generator that took some, with its start.
    """
    made: dict[_Generator, _Generator] = {}
    entropy_given: set[int] = set()
    counter = count()
    original_seed = random.Random.seed

    def entropy(bits: int = 128) -> int:
        number = number_from(seed, next(counter))
        entropy_given.add(number)
        return number

    def seed_and_note(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is not None:
            original_seed(self, a, version)
            return
        original_seed(self, entropy(), version)
        if type(self) is random.Random:
            generator = _Python(self)
            made[generator] = generator.copy()

    bit_generator: Any = sys.modules.get("numpy.random.bit_generator")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(random.Random, "seed", seed_and_note)
        if bit_generator:
            # numpy's `SeedSequence` takes its entropy from this name.
            patch.setattr(bit_generator, "randbits", entropy, raising=False)
        yield made
    if bit_generator and entropy_given:
        made |= _numpy_generators_from(entropy_given, bit_generator.BitGenerator)


def _numpy_generators_from(entropy: set[int], base: Any) -> dict[_Generator, _Generator]:
    """Each of numpy's generators that has been seeded with one of these numbers, with its start.

    Their classes are native and cannot be patched, so they are looked for among all objects.
    """
    found: dict[_Generator, _Generator] = {}
    for value in gc.get_objects():
        if not issubclass(type(value), base):
            continue
        origin = getattr(value._seed_seq, "entropy", None)
        if isinstance(origin, int) and origin in entropy:
            start = type(value)(value._seed_seq)
            found[_Numpy(value)] = _Numpy(start)
    return found
