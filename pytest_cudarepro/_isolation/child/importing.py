"""The two ways to a rank: it does the imports itself, or a collector does them once and forks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.child import fork_safety, fork_server
from pytest_cudarepro._isolation.child.fork_safety import ImportProblem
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

_IMPORT_FAILS = ImportProblem(what="fails", remedy=None)
_IMPORT_MAKES_A_GROUP = ImportProblem(what="makes a process group", remedy="make it in a fixture")


def run_rank(descriptors: list[int], inheritance: fork_safety.Inheritance) -> NoReturn:
    """Be a rank that imports for itself. This is the plain path."""
    rank = Rank(descriptors, inheritance)
    identity = rank.identity
    assert identity.session is not None
    fork_safety.set_variables(identity.session.variables | identity.inherited)
    watches = ExitStack()
    watches.enter_context(randomness.seeding_new_generators(identity.seed))

    def stop_watching(_import_has_failed: bool) -> Rank:
        watches.close()
        return rank

    _import_and_run(identity.session, stop_watching)


def run_collector(descriptor: int, inheritance: fork_safety.Inheritance) -> NoReturn:
    """Be a collector, which imports once and forks ranks from the result. This is the fast path.

    If the imports have done something that a fork cannot inherit, it tells the parent and ends.
    """
    channel = Channel(descriptor)
    invocation, _ = channel.receive()
    assert isinstance(invocation, PytestInvocation | SpawnInvocation)
    fitness = fork_safety.Fitness()
    watches = ExitStack()
    queries = DeviceQueries(can_fork=lambda: not fitness.has_new_threads())

    def give_up(problem: ImportProblem) -> NoReturn:
        watches.close()
        ready = Ready(
            pid=os.getpid(),
            problem=problem.what,
            remedy=problem.remedy,
            temporary=inheritance.temporaries.latest,
        )
        channel.send(ready)
        os._exit(0)

    def serve_forks(import_has_failed: bool) -> Rank:
        """Returns only in a forked rank."""
        watches.close()
        if import_has_failed:
            give_up(_IMPORT_FAILS)  # each rank gets to meet the error itself, and to report it
        if problem := fitness.problem():
            give_up(problem)
        exit_handlers.drop_idle_finalizers()
        inheritance.shutdown.note_imports()
        # A collector runs no exit handlers, so the parent removes what they would have removed.
        to_remove = filter(exit_handlers.will_be_finalized, inheritance.temporaries.latest)
        ready = Ready(
            pid=os.getpid(),
            temporary=tuple(to_remove),
            variables_used=fork_safety.values_of(names_used),
        )
        channel.send(ready)
        _, descriptors = fork_server.serve(channel)
        queries.catch_up()
        return Rank(descriptors, inheritance)

    fork_safety.set_variables(invocation.variables)
    watches.enter_context(inheritance.importing(invocation.seed, _folder_for_copies(invocation)))
    names_used = watches.enter_context(fork_safety.noting_variables())
    watches.enter_context(queries.answered_by_forks())
    watches.enter_context(torch_api.on_rendezvous(lambda: give_up(_IMPORT_MAKES_A_GROUP)))
    _import_and_run(invocation, serve_forks)


def run_survey(descriptor: int, inheritance: fork_safety.Inheritance) -> NoReturn:
    """Collect all that the command line selects, say what that is, and run nothing."""
    channel = Channel(descriptor)
    invocation, _ = channel.receive()
    assert isinstance(invocation, PytestInvocation)
    fork_safety.set_variables(invocation.variables)
    watches = ExitStack()
    watches.enter_context(inheritance.importing(invocation.seed, _folder_for_copies(invocation)))

    def answer(selected: Selected | None) -> NoReturn:
        """`None` says that an import has begun to make a group, for which there are no peers."""
        watches.close()
        problem = None
        if selected is None:
            problem = _IMPORT_MAKES_A_GROUP.what
        temporary = inheritance.temporaries.latest
        channel.send(Ready(pid=os.getpid(), problem=problem, temporary=temporary))
        channel.send(selected)
        os._exit(0)

    watches.enter_context(torch_api.on_any_group(lambda: answer(None)))
    pytest_main.survey(invocation, answer)


def _folder_for_copies(invocation: Invocation) -> Path:
    return Path(f"{invocation.basetemp}-imports")


def _import_and_run(invocation: Invocation, become_rank: Callable[[bool], Rank]) -> NoReturn:
    """Import the tests, call `become_rank`, and run them in the rank that it returns.

    `become_rank` is told whether any of the imports has failed.
    """
    if isinstance(invocation, SpawnInvocation):
        adopted_runner.run(invocation, become_rank)
    else:
        pytest_main.run(invocation, become_rank)
