"""Giving every rank the same outcome of each step, so that none goes on without its peers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pytest_cudarepro._compat import dtensor_api, python_api
from pytest_cudarepro._facts.refusal import Refusal
from pytest_cudarepro._oracle.errors import CannotCompare, WrongGradient, WrongOutput, WrongShape
from pytest_cudarepro._util import exceptions
from pytest_cudarepro._util.text import name_ranks, one_line

ECHO = "a peer left the comparison"
"""A row of `_diagnosis/patterns` knows these words, so that the peer gets the blame."""
_VERDICTS = {
    sort.__name__: sort for sort in (CannotCompare, WrongShape, WrongOutput, WrongGradient)
}
_REFUSED, _RAISED = "refused", "raised"
_WORDS_OF_REFUSAL = re.compile(
    r"not (?:yet |currently )?(?:supported|implemented)|(?:does not|doesn't|do not) support"
    r"|unsupported|only supports?|got mixed|sharding propagation failed|sharding strategy",
    re.IGNORECASE,
)
# The peers of a rank that has raised may be in a collective of the op, which will never end.
_PATIENCE = {_RAISED: timedelta(seconds=0.5), _REFUSED: timedelta(seconds=5)}
_MOST_CHARACTERS = 600
_BYTES = 4096
_GROUPS: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()
"""For each default group, ours for each set of ranks. Connecting costs more than a comparison."""


class _Outcome(NamedTuple):
    sort: str = ""
    """Empty if the step went well."""
    message: str = ""


@dataclass(frozen=True)
class _Step:
    """Unlike `contextmanager`, it adds no frames of the standard library to a traceback."""

    end: Callable[[Exception | None], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        __tracebackhide__ = True
        if error is None or isinstance(error, Exception):
            self.end(error)


class Agreement:
    """The ranks of a mesh, which tell each other how each step of a comparison has gone.

    They do so over connections of their own. The groups under test may be out of step by then.
    """

    def __init__(
        self,
        ranks: Sequence[int],
        *,
        bystanders: Collection[int] = (),
        is_also_a_refusal: Callable[[Exception], bool],
    ) -> None:
        """`bystanders` are those of the ranks that do no work, and only share the outcome."""
        self._ranks = tuple(sorted(ranks))
        self._bystanders = bystanders
        self._is_also_a_refusal = is_also_a_refusal
        groups = _GROUPS.setdefault(dist.group.WORLD, {})
        if self._ranks not in groups:
            groups[self._ranks] = dtensor_api.unregistered_gloo_group(self._ranks)
        self._group = groups[self._ranks]

    def step(self, doing: str) -> _Step:
        """A block that is left without an error only if every rank leaves it so."""
        return _Step(partial(self._end_step, doing))

    def is_shared(self, text: str) -> bool:
        """Whether every rank has this text."""
        return len(set(self._exchange(_Outcome(message=text)).values())) == 1

    def _end_step(self, doing: str, error: Exception | None) -> None:
        """Raise the outcome of all. Where that is this rank's own error, return and let it pass."""
        __tracebackhide__ = True
        if error is None:
            _raise_for(self._exchange(_Outcome()), doing)
            return
        own = self._outcome_of(error)
        try:
            outcomes = self._exchange(own)
        except RuntimeError:  # the peers are stuck or gone, and this error is the news
            python_api.keep_for_ever(self._group)  # its destructor would wait for them
            outcomes = {}
        if outcomes and (own.sort in _VERDICTS or _are_all_refusals(outcomes)):
            _raise_for(outcomes, doing, error.__cause__)
        if isinstance(error, Refusal):  # a skip would hide that the ranks disagree
            raise RuntimeError(f"not every rank has refused: {error}") from error

    def _outcome_of(self, error: Exception) -> _Outcome:
        name, message = type(error).__name__, exceptions.message_of(error)[:_MOST_CHARACTERS]
        if type(error) in _VERDICTS.values():
            return _Outcome(name, message)
        if isinstance(error, Refusal):
            return _Outcome(_REFUSED, message)
        is_clear = isinstance(error, NotImplementedError) or _WORDS_OF_REFUSAL.search(message)
        if is_clear or self._is_also_a_refusal(error):
            return _Outcome(_REFUSED, f"{name}: {message}")
        return _Outcome(_RAISED, f"{name}: {message}")

    def _exchange(self, own: _Outcome) -> dict[int, _Outcome]:
        """It is a single call, so that a rank which gives up waiting stays in step."""
        text = json.dumps(own, ensure_ascii=False).encode(errors="replace")
        sent = torch.frombuffer(bytearray(text.ljust(_BYTES)), dtype=torch.uint8)
        buffers = {rank: bytearray(_BYTES) for rank in self._ranks}
        received = [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers.values()]
        work = self._group.allgather([received], [sent])
        if own.sort in _PATIENCE:
            work.wait(_PATIENCE[own.sort])
        else:
            work.wait()
        workers = [rank for rank in self._ranks if rank not in self._bystanders]
        return {rank: _Outcome(*json.loads(buffers[rank])) for rank in workers}


def _are_all_refusals(outcomes: dict[int, _Outcome]) -> bool:
    return all(outcome.sort == _REFUSED for outcome in outcomes.values())


def _raise_for(
    outcomes: dict[int, _Outcome], doing: str, cause: BaseException | None = None
) -> None:
    __tracebackhide__ = True
    failed = {rank: outcome for rank, outcome in outcomes.items() if outcome.sort}
    if not failed:
        return
    first = failed[min(failed)]
    if _are_all_refusals(outcomes):
        raise Refusal(f"{doing} is refused: {one_line(first.message)}")
    for rank, outcome in failed.items():
        if outcome.sort not in _VERDICTS:
            raise RuntimeError(f"{ECHO}: on rank {rank}, {doing} raised {outcome.message}")
    message = first.message
    alike = [rank for rank, outcome in failed.items() if outcome == first]
    if len(alike) < len(outcomes):
        message += f" (on {name_ranks(alike)})"
    raise _VERDICTS[first.sort](message) from cause
