"""One example on its way to the ranks, and what came of it."""

from __future__ import annotations

import io
import pickle
import re
from dataclasses import dataclass, field

from pytest_cudarepro._compat.hypothesis_api import LIVE_OBJECTS, Example
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._isolation.protocol.messages import Observations
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

MAX_EXAMPLE_MIB = 16
_DRAW_PLAIN_VALUES = "draw plain values, and build the rest from them in the test"


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One example that the ranks have run. It has passed, failed, or been rejected or refused."""

    example: Example
    failure: Failure | None = None
    rejected: bool = False
    refusal: str | None = None
    """Why all ranks have set it aside. Unlike a rejected example, Hypothesis counts it."""
    observations: Observations = field(default_factory=Observations)
    was_survived: bool = False
    """It has failed, and its ranks were kept."""
    follows_a_failure: bool = False
    """It ran in ranks that had survived another's failure."""

    @property
    def passed(self) -> bool:
        return self.failure is None and not self.rejected and self.refusal is None


def as_code(example: Example) -> str:
    code = ", ".join(f"{name}={one_line(repr(value), 400)}" for name, value in example.items())
    return quote_sorts_of_partial(code)


def quote_sorts_of_partial(code: str) -> str:
    """torch prints a placement as `Partial(sum)`, which is not the code that makes it."""
    return re.sub(r"\bPartial\((sum|avg|max|min|product)\)", r"Partial('\1')", code)


def pack(example: Example) -> bytes:
    """The example as a pickle for the ranks. `BadInput` says why one cannot be sent."""
    file = io.BytesIO()
    try:
        _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(example)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"the example {as_code(example)} cannot be pickled to send it to the ranks"
            f" ({one_line(str(error))}); {_DRAW_PLAIN_VALUES}"
        ) from None
    if file.tell() > MAX_EXAMPLE_MIB * 2**20:
        raise BadInput(
            f"an example is too large to send to the ranks: {file.tell():,} bytes, and the limit"
            f" is {MAX_EXAMPLE_MIB} MiB; {_DRAW_PLAIN_VALUES}, as tensor_specs() does"
        )
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """A pickler that refuses the objects through which Hypothesis draws while a test runs."""

    def persistent_id(self, value: object) -> None:
        if isinstance(value, LIVE_OBJECTS):
            raise BadInput(
                "st.data(), and any strategy that draws while the test runs, cannot be sent to the"
                " ranks, as Hypothesis stays in the parent; draw the values with @st.composite"
            )
