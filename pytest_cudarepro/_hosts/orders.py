"""What the leader can order for one rank on another host.

No order has the fields of its namesake in the ranks' own protocol. Those hold paths, pids and
pickles, so each follower fills them in for itself.
"""

from __future__ import annotations

import msgspec


class Tagged(msgspec.Struct, frozen=True, tag=True):
    """A value that travels with the name of its class, so that a union of them can be read."""


# For the rank itself.


class SetUp(Tagged, frozen=True):
    pass


class Call(Tagged, frozen=True):
    pass


class TearDown(Tagged, frozen=True):
    pass


class Leave(Tagged, frozen=True):
    pass


class Join(Tagged, frozen=True):
    pass


class HangUp(Tagged, frozen=True):
    pass


# For the follower, which holds the rank's process.


class Inspect(Tagged, frozen=True, kw_only=True):
    with_frames: bool


class DumpStacks(Tagged, frozen=True):
    pass


class GiveEvidence(Tagged, frozen=True):
    pass


class Kill(Tagged, frozen=True):
    pass


class Dismiss(Tagged, frozen=True):
    pass


Order = (
    SetUp | Call | TearDown | Leave | Join | HangUp
    | Inspect | DumpStacks | GiveEvidence | Kill | Dismiss
)  # fmt: skip
