"""The plugin's own sanitizers: their names, what a user asks of them, and what they count."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

STREAMS, COLLECTIVES, NAN = "streams", "collectives", "nan"
OWN_TOOLS = (STREAMS, COLLECTIVES, NAN)
REPLICAS = "replicas"
"""Among the patterns to ignore, this word says that replicas are meant to differ."""


@dataclass(frozen=True, kw_only=True)
class OwnTools:
    """Which of them are to run."""

    tools: tuple[str, ...]
    ignore: tuple[str, ...] = ()
    """Patterns of the paths whose findings are dropped."""


class Sink(Enum):
    """Where a value that is not finite becomes a finding."""

    NUMBER = "number"
    PARAMETER = "parameter"
    COPIED_PARAMETER = "copied parameter"
    """A model is often copied, or gathered, before it has been initialized."""

    @property
    def is_a_parameter(self) -> bool:
        return self is not Sink.NUMBER


class Source(Enum):
    """How a value that is not finite has come about. Of several, the first here is the cause."""

    MADE = "made"
    RECEIVED = "received"
    UNSEEN = "unseen"
    """No op has written it."""
    UNWRITTEN = "unwritten"
    OVERFLOW = "overflow"
    """It was made in a backward pass whose loss may be scaled."""
    MEANT = "meant"
    """It is an Inf that the job has passed as a number, as for a mask."""

    @property
    def weight(self) -> int:
        return list(Source).index(self)

    def counts_at(self, sink: Sink) -> bool:
        if self is Source.OVERFLOW:
            return sink.is_a_parameter
        if self is Source.UNWRITTEN:
            return sink is not Sink.COPIED_PARAMETER
        return self is not Source.MEANT


class Counted(NamedTuple):
    """Something that a tool has checked, or could not check."""

    tool: str
    was_checked: bool
    noun: str
    rest: str = ""
    """What follows the noun, in the singular and in the plural alike."""


COUNTED = {
    "device ops": Counted(STREAMS, True, "op", "on a GPU"),
    "host ops": Counted(STREAMS, True, "op", "on the CPU"),
    "ordered kernels": Counted(STREAMS, True, "Triton kernel"),
    "ordered calls": Counted(STREAMS, True, "collective"),
    "replays": Counted(STREAMS, True, "replay", "of CUDA graphs"),
    "unordered calls": Counted(STREAMS, False, "collective", "whose wait cannot be seen"),
    "results": Counted(COLLECTIVES, True, "result", "of collectives"),
    "replicas": Counted(COLLECTIVES, True, "replica"),
    "unseen results": Counted(COLLECTIVES, False, "result", "whose arrival was not seen"),
    "odd results": Counted(COLLECTIVES, False, "result", "of an unusual reduction or tensor"),
    "infinite results": Counted(COLLECTIVES, False, "result", "from a NaN or an Inf"),
    "lone calls": Counted(COLLECTIVES, False, "call", "not recorded by all members"),
    "lone replicas": Counted(COLLECTIVES, False, "replica", "not recorded by all members"),
    "free replicas": Counted(COLLECTIVES, False, "replica", "with leave to differ"),
    "lost kibibytes": Counted(COLLECTIVES, False, "kibibyte", "of records that came too fast"),
    "finite ops": Counted(NAN, True, "op"),
    "finite kernels": Counted(NAN, True, "Triton kernel"),
    "steps": Counted(NAN, True, "step", "of optimizers"),
    "captured ops": Counted(NAN, False, "op", "in CUDA graphs"),
    "large blocks": Counted(NAN, False, "unwritten tensor", "of over 1 GiB on the CPU"),
}
"""By the key under which it is stored."""
