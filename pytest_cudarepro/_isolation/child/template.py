"""A template: a fresh interpreter that has imported torch and run nothing."""

from __future__ import annotations

import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._inprocess import native_stack, start
from pytest_cudarepro._isolation.child import fork_safety, fork_server, rendezvous
from pytest_cudarepro._isolation.child.ending.shutdown import WholeShutdown
from pytest_cudarepro._isolation.child.importing import run_collector, run_rank, run_survey
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import RANK_VARIABLES, Exec, Ready
from pytest_cudarepro._util.unpatched import gc


def run_template(descriptor: int, seed: str, folder: Path, modules: Sequence[str]) -> NoReturn:
    """`modules` is torch and what is to be preloaded, or nothing."""
    with _never_returning():
        native_stack.install()
        channel = Channel(descriptor)
        gc.disable()  # importing makes little garbage, and looking for it is a fifth of the time
        read: set[str] = set()
        for module in modules[:1]:
            read |= _preload(module, channel)
        if "numpy" in sys.modules:
            importlib.import_module("numpy.random")  # lazy in numpy 2, but needed for reseeding
        torch_api.remember()
        if modules:
            _prepare_the_watcher()
        inheritance = fork_safety.Inheritance()
        with inheritance.importing(seed, folder):
            for module in modules[1:]:
                read |= _preload(module, channel)
        inheritance.shutdown.note_imports()
        gc.freeze()
        gc.enable()
        temporary = inheritance.temporaries.latest
        channel.send(
            Ready(os.getpid(), temporary=temporary, variables_used=fork_safety.values_of(read))
        )
        order, descriptors = fork_server.serve(channel)
        if isinstance(order, Exec):
            _exec(order, descriptors)
        if order.role == "store":
            rendezvous.host_store(descriptors[0])
        if order.role == "survey":
            run_survey(descriptors[0], inheritance)
        if order.role == "collector":
            run_collector(descriptors[0], inheritance)
        run_rank(descriptors, inheritance)


def run_fresh_rank(*descriptors: str) -> NoReturn:
    """Where an `Exec` leads."""
    with _never_returning():
        native_stack.install()
        importlib.import_module("torch")
        with suppress(ImportError):
            importlib.import_module("numpy.random")
        torch_api.remember()
        _prepare_the_watcher()
        run_rank([int(descriptor) for descriptor in descriptors], fork_safety.Inheritance())


def _prepare_the_watcher() -> None:
    # It rests on torch's private API. If that has changed, ranks still run, and log no calls.
    with suppress(Exception):
        start.prepare()


def _preload(module: str, channel: Channel) -> set[str]:
    """Returns the variables that the import has looked at."""
    with fork_safety.noting_variables() as names:
        importlib.import_module(module)
    own = names.intersection(RANK_VARIABLES) - os.environ.keys()
    if own and module != "torch":
        channel.send(
            Ready(os.getpid(), f"importing {module} reads {min(own)}", unfit_module=module)
        )
    elif fork_safety.cuda_started():
        problem = f"importing {module} starts CUDA, which forks could then not use"
        channel.send(Ready(os.getpid(), problem, "remove it from cudarepro_preload"))
    else:
        return names
    os._exit(1)


def _exec(order: Exec, descriptors: list[int]) -> NoReturn:
    os.dup2(descriptors[2], 1)
    os.dup2(descriptors[3], 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    fork_safety.set_variables(order.variables)
    os.execv(order.argv[0], [*order.argv, *map(str, descriptors)])


@contextmanager
def _never_returning() -> Iterator[None]:
    """No fork may fall back into the code of the process that it was forked from."""
    try:
        yield
    except WholeShutdown:
        raise
    except BaseException:
        with suppress(BaseException):
            traceback.print_exc()
    os._exit(1)
