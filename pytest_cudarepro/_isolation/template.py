"""A template: a fresh interpreter that has imported torch and run nothing."""

from __future__ import annotations

import faulthandler
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from pytest_cudarepro._isolation import forker, freshness
from pytest_cudarepro._isolation.channel import Channel
from pytest_cudarepro._isolation.child_session import run_collector, run_rank
from pytest_cudarepro._isolation.messages import Exec, Ready


def run_template(descriptor: int, modules: Sequence[str]) -> NoReturn:
    with _never_returning():
        faulthandler.enable()
        channel = Channel(descriptor)
        gc.disable()  # importing makes little garbage, and looking for it is a fifth of the time
        for module in modules:
            importlib.import_module(module)
            if freshness.cuda_started():
                problem = f"importing {module} starts CUDA, which forks could then not use"
                channel.send(Ready(os.getpid(), problem, "remove it from cudarepro_preload"))
                os._exit(1)
        gc.freeze()
        gc.enable()
        with suppress(ImportError):  # lazy in numpy 2; ranks can only be reseeded if it is here
            if "numpy" in sys.modules:
                importlib.import_module("numpy.random")
        channel.send(Ready(os.getpid()))
        job, descriptors = forker.serve(channel)
        if isinstance(job, Exec):
            _exec(job, descriptors)
        freshness.reseed(skip=set())
        if job.role == "collector":
            run_collector(descriptors[0])
        run_rank(descriptors)


def run_fresh_rank(*descriptors: str) -> NoReturn:
    """Where an `Exec` leads."""
    with _never_returning():
        importlib.import_module("torch")
        run_rank([int(descriptor) for descriptor in descriptors])


def _exec(job: Exec, descriptors: list[int]) -> NoReturn:
    os.dup2(descriptors[2], 1)
    os.dup2(descriptors[3], 2)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    freshness.set_variables(job.variables)
    os.execv(job.argv[0], [*job.argv, *map(str, descriptors)])


@contextmanager
def _never_returning() -> Iterator[None]:
    """No fork may fall back into the code of the process that it was forked from."""
    try:
        yield
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
