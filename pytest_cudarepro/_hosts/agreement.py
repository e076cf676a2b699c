"""Whether a test can run on several hosts, from what each of them has found for itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import pytest

from pytest_cudarepro._hardware.allocation import GpuAllocation
from pytest_cudarepro._hardware.requirements import Shortfall, attainable
from pytest_cudarepro._hosts.host_messages import Arrived
from pytest_cudarepro._isolation.protocol import parameters
from pytest_cudarepro._items.admission import NotRunnable
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.plan import Plan
from pytest_cudarepro._util.text import counted

_GRAVEST_FIRST = ("error", "failed", "skipped")


def arrival(
    item: pytest.Item, plan: Plan, own_obstacle: NotRunnable | None, allocation: GpuAllocation
) -> Arrived:
    """What this host says when it has come to a test."""
    spec = plan.rank_spec
    assert spec is not None
    digests = parameters.fingerprints(parameters.values_of(item))
    traits = {f"the parameter {name}": digest.hex() for name, digest in digests.items()}
    traits["the ranks marker"] = repr((spec.ranks, spec.hosts, spec.backend, sorted(spec.may_die)))
    traits["the sanitizer"] = spec.sanitize.tool if spec.sanitize else ""
    traits["the plugin's own sanitizers"] = repr(spec.own_tools.tools if spec.own_tools else ())
    gpus: tuple[str, ...] = ()
    if plan.gpu:
        gpus = tuple(gpu.uuid for gpu in allocation.usable)
    return Arrived(test=item.nodeid, obstacle=own_obstacle, traits=traits, gpus=gpus)


def obstacle(
    item: pytest.Item, plan: Plan, arrivals: Sequence[Arrived], allocation: GpuAllocation
) -> NotRunnable | None:
    """Why the test cannot run. `arrivals` has one for each of its hosts, in their order."""
    if gravest := _gravest_obstacle(arrivals):
        return gravest
    if difference := _first_difference(item, arrivals):
        return difference
    return _too_few_on_one_machine(item.config, plan, arrivals, allocation)


def _gravest_obstacle(arrivals: Sequence[Arrived]) -> NotRunnable | None:
    obstacles = [arrived.obstacle for arrived in arrivals]
    gravest = min(
        filter(None, obstacles),
        key=lambda obstacle: _GRAVEST_FIRST.index(obstacle.outcome),
        default=None,
    )
    if gravest is None:
        return None
    reason = gravest.reason
    if obstacles.count(gravest) < len(obstacles):
        reason += f" (on host {obstacles.index(gravest)})"
    # `to_install` is left out, as the summary's command would mend only this host.
    return NotRunnable(
        outcome=gravest.outcome, reason=reason, missing_hardware=gravest.missing_hardware
    )


def _first_difference(item: pytest.Item, arrivals: Sequence[Arrived]) -> NotRunnable | None:
    for host, arrived in enumerate(arrivals):
        differences = arrived.traits.items() ^ arrivals[0].traits.items()
        if differences:
            trait, _ = min(differences)
            reason = (
                f"the hosts have collected different tests as {item.nodeid}: {trait} differs"
                f" between host 0 and host {host}; give it the same value on every host"
            )
            return NotRunnable(outcome="error", reason=reason)
    return None


def _too_few_on_one_machine(
    config: pytest.Config, plan: Plan, arrivals: Sequence[Arrived], allocation: GpuAllocation
) -> NotRunnable | None:
    """Check that agents on one machine have GPUs enough, or they would wait for each other."""
    if not plan.gpu:
        return None
    needs = attainable(plan, allocation.usable, options.flag(config, "--share-gpus"))
    if not needs:
        return None
    agents_by_gpus = Counter(frozenset(arrived.gpus) for arrived in arrivals)
    for gpus, agents in agents_by_gpus.items():
        wanted = needs.count * agents
        if agents == 1 or len(gpus) >= wanted:
            continue
        shortfall = Shortfall(
            needs=counted(wanted, "GPU"),
            found=f"{len(gpus)}, which {agents} of the hosts have in common",
            is_hardware=True,
        )
        if options.flag(config, "--strict-hardware"):
            reason = f"{shortfall} (--strict-hardware)"
            return NotRunnable(outcome="failed", reason=reason, missing_hardware=shortfall)
        return NotRunnable(outcome="skipped", reason=str(shortfall), missing_hardware=shortfall)
    return None
