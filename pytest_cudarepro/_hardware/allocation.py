"""A parent's GPUs: which it may use, which it sees, and its lease on them."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_cudarepro._hardware import visibility
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.machine import INVENTORY_VARIABLE, LEASE_VARIABLE, Machine
from pytest_cudarepro._hardware.placement import Placement, place
from pytest_cudarepro._hardware.requirements import describe_found
from pytest_cudarepro._plan.markers import GpuNeeds
from pytest_cudarepro._plan.names import STAND_IN_VARIABLE, WORKER_SLOT_VARIABLE
from pytest_cudarepro._util.errors import BadInput

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.leases import Leases


class GpuAllocation:
    """The GPUs of one pytest process, which is a plain run, xdist's controller or a worker.

    It may be made before pytest is configured, so it looks at the machine only when asked. Under
    `--gpus`, `pin` then narrows what CUDA sees in this process. The controller undoes that in
    `assign_slots`, and each worker pins the one GPU of its slot. A test that needs GPUs runs
    between `acquire` and `release`, and `held` is `None` at all other times.
    """

    def __init__(
        self,
        config: pytest.Config,
        environ: Mapping[str, str],
        choice: str | None = None,
        slot: int | None = None,
    ) -> None:
        self.choice = choice
        """The value of `--gpus`."""
        self.held: tuple[Gpu, ...] | None = None
        self._config = config
        self._environ = dict(environ)
        self._slot = slot
        """This worker's number among those of its host, or `None` if it is no worker."""
        self._worker_error: pytest.UsageError | None = None
        self._pin = pytest.MonkeyPatch()
        self._lease_variable = pytest.MonkeyPatch()
        config.add_cleanup(self.unpin)

    @cached_property
    def machine(self) -> Machine:
        with _as_usage_error():
            return Machine(self._environ)

    @cached_property
    def usable(self) -> tuple[Gpu, ...]:
        """All the GPUs that the run may use."""
        if self.choice is None:
            return self.machine.visible
        with _as_usage_error(*self.machine.inventory.problems):
            return visibility.select(self.choice, self.machine.visible)

    @cached_property
    def own(self) -> tuple[Gpu, ...]:
        """The GPUs that CUDA sees in this process."""
        if self.choice is None:
            return self.machine.seen_by_cuda
        if self._slot is None or not self.usable:
            return self.usable
        return (self.usable[self._slot % len(self.usable)],)

    @property
    def runs_elsewhere(self) -> bool:
        """Whether every test runs in a remote worker, which has GPUs of its own."""
        specs = getattr(self._config.known_args_namespace, "tx", None)
        if self._slot is not None or not specs:
            return False
        return all(is_remote(spec) for spec in specs)

    def place(self, needs: GpuNeeds | None, *, isolated: bool) -> Placement:
        # Where any GPU has slices, CUDA may show this process one of those in place of a whole GPU.
        sees_one_slice = len(self.own) == 1 and self.own[0].is_slice
        if needs and self.machine.inventory.has_slices and not sees_one_slice:
            isolated = True
        return place(needs, isolated=isolated, own=self.own, usable=self.usable)

    def variables_for(self, gpus: Sequence[Gpu], *, by_uuid: bool = False) -> dict[str, str]:
        return visibility.variables_for(gpus, self.machine.inventory, by_uuid=by_uuid)

    def pin(self) -> None:
        if self.runs_elsewhere:
            return
        try:
            for name, value in self.variables_for(self.own).items():
                self._pin.setenv(name, value)
        except pytest.UsageError as error:
            if self._slot is None:
                raise
            # xdist would take an error this early for a crash, and start the worker again.
            self._worker_error = error

    def unpin(self) -> None:
        self._pin.undo()

    def check(self) -> None:
        """Raise now any usage error that a test would meet later."""
        if self._slot is not None or self.runs_elsewhere:
            return
        gpus = self.usable  # This checks the inventory file and the value of --gpus.
        if gpus and self.choice:
            with _as_usage_error():
                _ = self._leases  # This checks the lock folder.

    def check_worker(self) -> None:
        if self._worker_error:
            raise self._worker_error

    def assign_slots(self, specs: list[Any]) -> None:
        """Give each worker its place on its host. A replacement is made from the same spec."""
        self.unpin()  # Each worker makes the choice anew, from the list that we inherited.
        taken: Counter[str] = Counter()
        for spec in specs:
            host = _host_of(spec)
            spec.env[WORKER_SLOT_VARIABLE] = f"{taken[host]}:{self.choice}"
            taken[host] += 1

    def header(self) -> list[str]:
        if self.runs_elsewhere:
            return ["each remote worker uses the GPUs of its own host"]
        line = f"GPUs: {describe_found(self.usable)}"
        if self.machine.simulation:
            line += f", simulated by {INVENTORY_VARIABLE}"
        elif self._environ.get(STAND_IN_VARIABLE):
            line += ", which are stand-ins, so that no verdict says anything about a bug"
        if self.choice and len(self.usable) > 1 and self._config.getoption("tx", None):
            return [
                line,
                "each worker sees one GPU, so a test that counts GPUs itself may skip;"
                " mark it gpu(n) to give it n GPUs",
            ]
        return [line]

    @cached_property
    def _leases(self) -> Leases:
        from pytest_cudarepro._hardware.leases import Leases, lock_folder

        # A nested pytest divides its test's GPUs, so it contends only with its own workers.
        scope = self._environ.get(LEASE_VARIABLE, "").partition(":")[0]
        if not scope.isalnum():
            scope = "top"
        if self.machine.simulation:
            scope += "-simulated"
        leases = Leases(lock_folder(self._environ), scope)
        self._config.add_cleanup(leases.close)
        return leases

    @property
    def lease_file(self) -> Path | None:
        with suppress(BadInput):  # A test that needs a lease will be told.
            return self._leases.path
        return None

    def acquire(self, placement: Placement, waiting: Callable[[float], None]) -> None:
        if not placement.pool or sys.platform != "linux":
            self.held = placement.pick(placement.pool)
            return
        self.held = self._leases.acquire(placement, waiting)
        lease = f"{self._leases.token}:{visibility.as_uuids(self.held)}"
        self._lease_variable.setenv(LEASE_VARIABLE, lease)

    def release(self) -> None:
        has_leases = "_leases" in vars(self)  # A look at the property would make them.
        if has_leases:
            self._leases.release()
        self._lease_variable.undo()
        self.held = None

    def is_contended(self) -> bool:
        if not self.held:
            return False
        return self._leases.anyone_waiting()


def is_remote(spec: str) -> bool:
    return "ssh=" in spec or "socket=" in spec or "via=" in spec


def _host_of(spec: Any) -> str:
    """The host in one of execnet's specs, such as `socket=host:8888` or `ssh=-p 22 user@host`."""
    socket_host = (spec.socket or "").rpartition(":")[0]
    if socket_host:
        address = socket_host
    elif spec.ssh:
        address = spec.ssh
    elif spec.via:
        address = spec.via
    else:
        return "localhost"
    host = str(address).split()[-1].rpartition("@")[2]
    if host in ("127.0.0.1", "::1"):
        return "localhost"
    return host


@contextmanager
def _as_usage_error(*context: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        message = str(error)
        for remark in context:
            message += f" ({remark})"
        raise pytest.UsageError(message) from None
