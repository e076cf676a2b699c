"""The two ways to a rank: it does the imports itself, or a collector does them once and forks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.child import fork_safety, fork_server
from pytest_cudarepro._isolation.child.inherited import exit_handlers, randomness
from pytest_cudarepro._isolation.child.inherited.device_queries import DeviceQueries
from pytest_cudarepro._isolation.child.rank import Rank
from pytest_cudarepro._isolation.child.running import adopted_runner, pytest_main
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    Invocation,
    PytestInvocation,
    Ready,
    Selected,
    SpawnInvocation,
)
from pytest_cudarepro._util.unpatched import os


def run_rank(descriptors: list[int], inheritance: fork_safety.Inheritance) -> NoReturn:
    """The plain path: a rank that imports for itself."""
    rank = Rank(descriptors, inheritance)
    assert rank.identity.session is not None
    fork_safety.set_variables(rank.identity.session.variables | rank.identity.inherited)
    watches = ExitStack()
    watches.enter_context(randomness.seeding_new_generators(rank.identity.seed))

    def stop_watching(_: bool) -> Rank:
        watches.close()
        return rank

    _run(rank.identity.session, stop_watching)


def run_collector(descriptor: int, inheritance: fork_safety.Inheritance) -> NoReturn:
    """The fast path: import once, and fork ranks from the result."""
    channel = Channel(descriptor)
    session, _ = channel.receive()
    assert isinstance(session, PytestInvocation | SpawnInvocation)
    fitness, watches = fork_safety.Fitness(), ExitStack()
    queries = DeviceQueries(lambda: not fitness.has_new_threads())

    def give_up(problem: str, remedy: str | None) -> NoReturn:
        watches.close()
        channel.send(Ready(os.getpid(), problem, remedy, inheritance.temporaries.latest))
        os._exit(0)

    def fork_rank(had_trouble: bool) -> Rank:
        watches.close()
        # Each rank gets to meet an import error itself, and to report it.
        if unfit := ("fails", None) if had_trouble else fitness.problem():
            give_up(*unfit)
        exit_handlers.drop_idle_finalizers()
        inheritance.shutdown.note_imports()
        doomed = tuple(filter(exit_handlers.will_be_finalized, inheritance.temporaries.latest))
        variables = fork_safety.values_of(used)
        channel.send(Ready(os.getpid(), temporary=doomed, variables_used=variables))
        _, descriptors = fork_server.serve(channel)
        queries.catch_up()
        return Rank(descriptors, inheritance)

    fork_safety.set_variables(session.variables)
    watches.enter_context(inheritance.importing(session.seed, Path(f"{session.basetemp}-imports")))
    used = watches.enter_context(fork_safety.noting_variables())
    watches.enter_context(queries.answered_by_forks())
    watches.enter_context(
        torch_api.on_rendezvous(lambda: give_up("makes a process group", "make it in a fixture"))
    )
    _run(session, fork_rank)


def run_survey(descriptor: int, inheritance: fork_safety.Inheritance) -> NoReturn:
    """Collect all that the command line selects, say what that is, and run nothing."""
    channel = Channel(descriptor)
    session, _ = channel.receive()
    assert isinstance(session, PytestInvocation)
    fork_safety.set_variables(session.variables)
    watches = ExitStack()
    watches.enter_context(inheritance.importing(session.seed, Path(f"{session.basetemp}-imports")))

    def answer(selected: Selected | None) -> NoReturn:
        watches.close()
        problem = None if selected else "makes a process group"
        channel.send(Ready(os.getpid(), problem, temporary=inheritance.temporaries.latest))
        channel.send(selected)
        os._exit(0)

    watches.enter_context(torch_api.on_any_group(lambda: answer(None)))
    pytest_main.survey(session, answer)


def _run(session: Invocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    """`become_rank` is called after the imports, and is told whether any of them has failed."""
    if isinstance(session, SpawnInvocation):
        adopted_runner.run(session, become_rank)
    pytest_main.run(session, become_rank)
