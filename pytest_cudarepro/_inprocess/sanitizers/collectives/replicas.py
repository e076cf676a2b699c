"""Writing down the fingerprints of tensors that the job has declared to be equal across ranks."""

from __future__ import annotations

import weakref
from collections import Counter
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import torch

from pytest_cudarepro._compat import training_api, work_api
from pytest_cudarepro._compat.work_api import Group
from pytest_cudarepro._facts.sanitizers import REPLICAS
from pytest_cudarepro._inprocess.imports import after_import
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import sites, tensors
from pytest_cudarepro._inprocess.sanitizers.channels import Channels
from pytest_cudarepro._inprocess.sanitizers.collectives import fingerprints
from pytest_cudarepro._inprocess.sanitizers.collectives.readings import Numbers, Reading, Readings
from pytest_cudarepro._inprocess.sanitizers.flight import Channel
from pytest_cudarepro._inprocess.sanitizers.parameters import names_of_parameters
from pytest_cudarepro._inprocess.sanitizers.sites import Site
from pytest_cudarepro._inprocess.sanitizers.tool import Part, Surroundings, own_work
from pytest_cudarepro._util.unpatched import time

_MOST_IN_A_RECORD = 1000
_MOST_OCCASIONS = 4096


class _Peers(NamedTuple):
    """The ranks that must have the same values."""

    channel: Channel
    rank: int
    size: int


class _Declared(NamedTuple):
    parameter: weakref.ref[Any]
    name: str
    peers: _Peers | None
    """None for a DTensor, whose placements say that."""


class Replicas(Part):
    """It looks at DDP's parameters and at `Replicate()` after each step of their optimizer.

    It also looks where a DTensor is made of local tensors, and where it is made whole.
    """

    def __init__(self, surroundings: Surroundings, channels: Channels, readings: Readings) -> None:
        super().__init__(surroundings)
        self._channels = channels
        self._readings = readings
        self._may_all_differ = REPLICAS in self.ignore
        self._may_ddps_differ = False
        self._has_dtensor_hooks = False
        self.after_fork()

    def after_fork(self) -> None:
        self._declared: dict[int, _Declared] = {}
        """By the parameter's id."""
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._occasions: dict[Channel, tuple[int, Counter[str]]] = {}
        """How often each has come since the group's last collective."""

    def install_hooks(self) -> None:
        training_api.after_each_step(self.guarded(self._after_step))
        ddp = torch.nn.parallel.DistributedDataParallel
        training_api.after_call(ddp, "__init__", self.guarded(self._declare))
        after_import(training_api.AVERAGERS, self.guarded(self._watch_averagers))
        for module in training_api.DTENSOR_MODULES:
            after_import(module, self.guarded(self._watch_dtensor))

    def _watch_averagers(self, module: Any) -> None:
        def let_ddps_differ(*_: object) -> None:
            self._may_ddps_differ = True  # it is local SGD

        training_api.after_call(module.ModelAverager, "__init__", let_ddps_differ)

    def _watch_dtensor(self, module: Any) -> None:
        if not self._has_dtensor_hooks:
            self._has_dtensor_hooks = True
            made = self.guarded(lambda dtensor, _: self._look_at(dtensor, "from_local"))
            gathered = self.guarded(lambda _, dtensor: self._look_at(dtensor, "full_tensor"))
            training_api.after_call(module.DTensor, "from_local", made)
            training_api.after_call(module.DTensor, "full_tensor", gathered)

    def _declare(self, _: object, model: Any) -> None:
        peers = self._peers_in(work_api.describe(model.process_group))
        if peers:
            for name, parameter in training_api.replicated_by_ddp(model):
                self._remember(parameter, name, peers)

    def _remember(self, parameter: Any, name: str, peers: _Peers | None) -> None:
        key, declared = id(parameter), self._declared
        reference = weakref.ref(parameter, lambda _: declared.pop(key, None))
        declared[key] = _Declared(reference, name, peers)

    def _after_step(self, optimizer: Any) -> None:
        step = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        by_peers: dict[_Peers, dict[str, torch.Tensor]] = {}
        with own_work():
            parameters = list(training_api.parameters_of(optimizer))
            self._name_dtensors(parameters)
            for parameter in parameters:
                declared = self._declared.get(id(parameter))
                for peers in self._peers_of(parameter, declared) if declared else ():
                    assert declared is not None
                    named = by_peers.setdefault(peers, {})
                    name = f"parameter {declared.name}"
                    if name in named:  # of another model
                        name += f" ({len(named)})"
                    named[name] = training_api.local_part(parameter)
            site = sites.here()
            for peers, named in by_peers.items():
                self._write_down(peers, named, site, step=step)

    def _name_dtensors(self, parameters: list[Any]) -> None:
        unnamed = {}
        for place, parameter in enumerate(parameters):
            is_new = training_api.is_a_dtensor(parameter) and id(parameter) not in self._declared
            if is_new and any(training_api.groups_that_replicate(parameter)):
                unnamed[place] = parameter
        if unnamed:
            names = names_of_parameters()
            for place, parameter in unnamed.items():
                self._remember(parameter, names.get(id(parameter), f"#{place}"), None)

    def _peers_of(self, tensor: Any, declared: _Declared | None) -> list[_Peers]:
        if declared and declared.peers:
            if self._may_ddps_differ:
                self.ledger.count("free replicas")
                return []
            return [declared.peers]
        groups = map(work_api.describe, training_api.groups_that_replicate(tensor))
        return list(filter(None, map(self._peers_in, groups)))

    def _peers_in(self, group: Group) -> _Peers | None:
        channel = self._channels.of_group(group)
        if channel is None or group.size < 2:
            return None
        return _Peers(channel, group.rank, group.size)

    def _look_at(self, dtensor: Any, method: str) -> None:
        if not training_api.is_a_dtensor(dtensor):
            return
        with own_work():
            for peers in self._peers_of(dtensor, None):
                named = {f"the DTensor of {method}": training_api.local_part(dtensor)}
                self._write_down(peers, named, sites.here(), step=None)

    def _write_down(
        self, peers: _Peers, named: dict[str, torch.Tensor], site: Site, *, step: int | None
    ) -> None:
        if self._may_all_differ or (self.ignore and sites.is_ignored([site], self.ignore)):
            self.ledger.count("free replicas", len(named))
            return
        names = [name for name, tensor in named.items() if tensors.can_be_read_now(tensor)]
        for first in range(0, len(names), _MOST_IN_A_RECORD):
            some = names[first : first + _MOST_IN_A_RECORD]
            # Ranks need not step alike, as under DDP's `join`, or run the same lines.
            sorts = [(tuple(named[name].shape), named[name].dtype) for name in some]
            record = {
                "is": "replicas",
                "at": time.time(),
                "join": peers.channel.join,
                "channel": peers.channel.name,
                "occasion": self._occasion(peers.channel, repr((sites.in_words(site), sorts))),
                "rank": peers.rank,
                "size": peers.size,
                "where": sites.location(site),
                "step": step,
                "names": some,
            }
            if self._readings.is_full:
                self.ledger.count("lone replicas", len(some))
            else:
                reading = Reading.of(_joined([fingerprints.exact(named[name]) for name in some]))
                self._readings.when_there([reading], partial(self._write, record))

    def _write(self, record: Record, hashes: Numbers) -> None:
        self.ledger.write(record | {"hashes": [one for part in hashes for one in part]})

    def _occasion(self, channel: Channel, what: str) -> str:
        """A name that the other members give to the same moment, and to no other."""
        collectives = self._channels.collectives_in(channel)
        since, times = self._occasions.get(channel, (None, Counter()))
        if since != collectives:
            times = Counter()
            self._occasions[channel] = collectives, times
        digest = f"{crc32(what.encode()):x}"
        if digest not in times and len(times) >= _MOST_OCCASIONS:
            return f"alone {time.time()}"
        times[digest] += 1
        return f"{collectives} {digest} {times[digest]}"


def _joined(hashes: list[torch.Tensor]) -> list[torch.Tensor]:
    if len({one.device for one in hashes}) > 1:
        return hashes
    return [torch.cat(hashes)]
