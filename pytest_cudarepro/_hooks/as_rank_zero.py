"""Under `--ranks`, the parent imports conftests and tests as rank 0 would under torchrun."""

from __future__ import annotations

import importlib
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

import pytest

from pytest_cudarepro._compat import torch_api
from pytest_cudarepro._isolation.protocol.topology import Topology

_UNUSED_PORT = 29500
"""A port for modules that read `MASTER_PORT` on import. Nothing in the parent connects to it."""


class AsRankZero:
    """A pytest plugin that gives the parent the variables of rank 0, and refuses it any group.

    It acts from before the first conftests until `end`. That comes with the end of collection, or
    before xdist starts its workers, and may come more than once.
    """

    def __init__(self, config: pytest.Config, ranks: int) -> None:
        self.ranks = ranks
        self._undo = ExitStack()
        config.add_cleanup(self.end)
        patch = self._undo.enter_context(pytest.MonkeyPatch.context())
        topology = Topology.on_this_host(ranks, ranks, _UNUSED_PORT, Path())
        for name, value in topology.variables_of(0).items():
            if not name.startswith("TORCHELASTIC_"):
                patch.setenv(name, value)
        importlib.import_module("torch.distributed")
        self._undo.enter_context(torch_api.on_any_group(_refuse))

    def end(self) -> None:
        self._undo.close()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        self.end()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_setupnodes(self) -> None:
        # The workers would inherit the variables, and take them for the user's.
        self.end()


def _refuse() -> NoReturn:
    __tracebackhide__ = True
    raise pytest.UsageError(
        "under --ranks, a process group cannot be made while pytest starts or imports the tests,"
        " because the pytest process has no peers; make the group in a fixture"
    )
