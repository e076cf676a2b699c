"""Replaying one op, and shrinking its arguments while it fails in the same way."""

from __future__ import annotations

from typing import Protocol

from msgspec.structs import replace

from pytest_cudarepro._facts.calls import Atom, Op
from pytest_cudarepro._replay import op_changes, op_code, tensors
from pytest_cudarepro._replay.draft import CannotReplay, Draft
from pytest_cudarepro._util.secrets import Secrets

_WITH_FILES = ("aten.from_file", "aten.save")


class DraftRunner(Protocol):
    """What runs drafts for the shrinker, and keeps each that has failed as the job did."""

    def attempt(self, draft: Draft, *, needs_control: bool = False) -> bool:
        """Whether the draft fails as the job did, and its control passes if that is needed."""


def without_secrets(op: Op, secrets: Secrets) -> Op:
    """The op with secrets hidden in its strings, as `_assert_async` takes the job's own message."""

    def hide(atom: Atom) -> Atom:
        if isinstance(atom, str):
            return secrets.hide(atom)
        return atom

    return op_changes.with_atoms(op, hide)


def first_draft(op: Op) -> Draft:
    """The draft with which `shrink` starts."""
    if not op.name.startswith("aten.") or op.name in _WITH_FILES:
        raise CannotReplay(f"{op.name} is not one of the ops that a test can call with torch alone")
    return op_code.draft(_small_enough(op))


def shrink(op: Op, runner: DraftRunner) -> None:
    """Try ever simpler drafts of the op. The last that `runner` has accepted is the result."""
    op = _small_enough(op)
    if runner.attempt(op_code.draft(op)):
        _Shrinker(op, runner).run()


class _Shrinker:
    """A greedy search for the simplest op that fails as the job's did.

    It drops the strides and the values that do not matter, then looks for a control, and then
    makes the dimensions smaller. Two things hold throughout:

    - `_op` has failed as the job did, and no draft has been accepted since.
    - Once there is a control, a draft is accepted only if its control passes too. That keeps the
      search from drifting to another bug: index 500 of 500 rows fails in 1 row as well, but so
      would index 499, which the job could use.
    """

    def __init__(self, op: Op, runner: DraftRunner) -> None:
        self._op = op
        self._runner = runner

    def run(self) -> None:
        self._simplify_tensors()
        has_control = self._find_control()
        for size in sorted(_sizes(self._op) - _indexed_sizes(self._op), reverse=True):
            self._shrink_size(size, with_control=has_control)

    def _simplify_tensors(self) -> None:
        for position in range(len(op_changes.tensors_of(self._op))):
            for simplification in ({"strides": None}, {"values": None, "extremes": ()}):
                tensor = op_changes.tensors_of(self._op)[position]
                simpler = replace(tensor, **simplification)
                self._try(op_changes.with_tensor(self._op, position, simpler), with_control=False)

    def _find_control(self) -> bool:
        for guess in op_changes.with_one_odd_element(self._op):
            if self._try(guess, with_control=True):
                return True
        if op_changes.tamed(self._op) == self._op:
            return False  # the control would be the replay itself
        return self._runner.attempt(op_code.draft(self._op, with_control=True), needs_control=True)

    def _shrink_size(self, size: int, *, with_control: bool) -> None:
        """Shrink all dimensions of this size together, as an op often needs them to be equal."""
        while size > 1:
            new_size = self._try_smaller(size, with_control=with_control)
            if new_size is None:
                return
            size = new_size

    def _try_smaller(self, size: int, *, with_control: bool) -> int | None:
        for new_size in dict.fromkeys((1, 2, size // 2)):
            if new_size >= size:
                continue
            for resize in (op_changes.resized_with_lists, op_changes.resized):
                if self._try(resize(self._op, size, new_size), with_control=with_control):
                    return new_size
        return None

    def _try(self, candidate: Op, *, with_control: bool) -> bool:
        """Go on from the candidate if it fails as the job did."""
        if candidate == self._op:
            return False
        draft = op_code.draft(candidate, with_control=with_control)
        if not self._runner.attempt(draft, needs_control=with_control):
            return False
        self._op = candidate
        return True


def _small_enough(op: Op) -> Op:
    """The op with its largest dimensions halved until its tensors can be built."""
    while sum(map(tensors.elements, op_changes.tensors_of(op))) > tensors.MOST_ELEMENTS:
        largest = max(_sizes(op), default=1)
        if largest == 1:
            raise CannotReplay("its tensors are too large to try")
        op = op_changes.resized_with_lists(op, largest, largest // 2)
    return op


def _sizes(op: Op) -> set[int]:
    sizes: set[int] = set()
    for tensor in op_changes.tensors_of(op):
        sizes.update(tensor.shape)
    return sizes


def _indexed_sizes(op: Op) -> set[int]:
    """The sizes that the harmless indices may point into, which must therefore stay.

    The control does not guard them, since an op that checks no index would not complain.
    """
    indexed = set()
    for tensor in op_changes.tensors_of(op):
        if type(tensor.fill) is int and tensor.fill > 1:
            large_enough = [size for size in _sizes(op) if size > tensor.fill]
            if large_enough:
                indexed.add(min(large_enough))
    return indexed
