"""The events that a listener gets.

To add a listener, write a subclass of `Listener` in a new file of this folder, and give an instance
to `start.prepare().add`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class World:
    """A default group that this process has joined."""

    rank: int
    size: int
    backend: str
    store: str
    """What tells the store at which its ranks have met from other stores."""


@dataclass(frozen=True, kw_only=True)
class SharedGroup:
    """A group that has met at a store of its own, and so may join processes of several worlds."""

    id: str
    rank: int
    size: int
    store: str


@dataclass(slots=True)
class CollectiveCall:
    """A collective, send or receive, as it reaches torch's dispatcher."""

    op: str
    """The name of the op in `torch.ops.c10d`, such as `allreduce_`."""
    arguments: dict[str, Any]
    """The real arguments, by the names and in the order of the op's schema."""


@dataclass(slots=True)
class OpCall:
    """An op on real tensors, beneath autograd and beneath subclasses such as DTensor."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener:
    """Something that the watcher tells what torch does. Override the events that you need.

    It listens from `Watcher.add` until `Watcher.remove`, a fork, or a fault. A fault is any
    `Exception` that one of its methods raises. The job and the other listeners never notice one.

    Events come in the thread that makes the call, with `__torch_function__` turned off. What a
    `before_` method returns comes back as `note`, in either the `after_` or the `_raised` event
    of the same call. A listener must not change a call, or keep its tensors, group or error.
    """

    wants_ops = False
    """Ops are intercepted only while some listener wants them, as that slows each of them."""
    follows_forks = False
    """Whether it goes on listening in a fork, where it first gets `after_fork`."""

    def new_world(self, world: World) -> None:
        """The process has made a default group, or had one when this listener was added."""

    def new_shared_group(self, group: SharedGroup) -> None:
        """The process has made a group beside its world, as for sending weights to an engine."""

    def before_collective(self, call: CollectiveCall) -> Any:
        """The call is about to be handed to its backend."""

    def after_collective(self, call: CollectiveCall, note: Any, result: Any) -> None:
        """The backend has taken the call. The `Work` in the result may still be under way."""

    def collective_raised(self, call: CollectiveCall, note: Any, error: BaseException) -> None:
        """The backend has refused the call. An error in a later `wait` is not seen."""

    def before_op(self, call: OpCall) -> Any:
        """The op is about to run."""

    def after_op(self, call: OpCall, note: Any, result: Any) -> None:
        """The op has returned. Its kernels may still be running on a GPU."""

    def op_raised(self, call: OpCall, note: Any, error: BaseException) -> None:
        """The op has raised an error, which goes on to the job."""

    def after_fork(self) -> None:
        """This is a new process. Only a listener that `follows_forks` is told."""

    def after_fault(self, error: Exception) -> None:
        """It has raised this error, and gets no more events."""
