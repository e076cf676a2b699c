"""Whether a test can run on several hosts, from what each of them has found for itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import pytest

from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.requirements import Shortfall, attainable
from pytest_cudarepro._hosts.host_messages import Arrived, Obstacle
from pytest_cudarepro._isolation.protocol import parameters
from pytest_cudarepro._items.admission import NotRunnable
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.text import counted

_GRAVEST_FIRST = ("error", "failed", "skipped")


def arrival(
    item: pytest.Item, plan: Plan, own: NotRunnable | None, allocation: GpuAllocation
) -> Arrived:
    spec = plan.rank_spec
    assert spec is not None
    digests = parameters.fingerprints(parameters.values_of(item))
    traits = {f"the parameter {name}": digest.hex() for name, digest in digests.items()}
    traits["the ranks marker"] = repr((spec.ranks, spec.hosts, spec.backend, sorted(spec.may_die)))
    traits["the sanitizer"] = spec.sanitize.tool if spec.sanitize else ""
    lack = own.missing_hardware if own else None
    needs_and_found = (lack.needs, lack.found) if lack else None
    return Arrived(
        item.nodeid,
        Obstacle(own.outcome, own.reason, needs_and_found) if own else None,
        traits,
        tuple(gpu.uuid for gpu in allocation.usable) if plan.gpu else (),
    )


def obstacle(
    item: pytest.Item, plan: Plan, arrivals: Sequence[Arrived], allocation: GpuAllocation
) -> NotRunnable | None:
    """`arrivals` has one for each host of the test, in their order."""
    obstacles = [(host, each.obstacle) for host, each in enumerate(arrivals) if each.obstacle]
    if obstacles:
        host, worst = min(obstacles, key=lambda pair: _GRAVEST_FIRST.index(pair[1].outcome))
        where = "" if all(each.obstacle == worst for each in arrivals) else f" (on host {host})"
        lack = Shortfall(*worst.missing_hardware, True) if worst.missing_hardware else None
        return NotRunnable(worst.outcome, worst.reason + where, lack)
    for host, each in enumerate(arrivals):
        if differences := sorted(each.traits.items() ^ arrivals[0].traits.items()):
            return NotRunnable(
                "error",
                f"the hosts have collected different tests as {item.nodeid}:"
                f" {differences[0][0]} differs between host 0 and host {host};"
                " give it the same value on every host",
            )
    return _too_few_on_one_machine(item.config, plan, arrivals, allocation)


def _too_few_on_one_machine(
    config: pytest.Config, plan: Plan, arrivals: Sequence[Arrived], allocation: GpuAllocation
) -> NotRunnable | None:
    """Agents that run on one machine would otherwise wait for each other's GPUs for ever."""
    share = options.flag(config, "--share-gpus")
    needs = attainable(plan, allocation.usable, share) if plan.gpu else None
    for gpus, agents in Counter(frozenset(each.gpus) for each in arrivals).items():
        if needs and agents > 1 and len(gpus) < needs.count * agents:
            found = f"{len(gpus)}, which {agents} of the hosts have in common"
            lack = Shortfall(counted(needs.count * agents, "GPU"), found, is_hardware=True)
            if options.flag(config, "--strict-hardware"):
                return NotRunnable("failed", f"{lack} (--strict-hardware)", lack)
            return NotRunnable("skipped", str(lack), lack)
    return None
