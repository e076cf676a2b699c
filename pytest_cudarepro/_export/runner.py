"""The end of a script: the code that sets up each rank and calls the test, and the launcher."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_cudarepro._export.exportable import FIXTURES, Exportable
from pytest_cudarepro._export.extraction import Extract
from pytest_cudarepro._export.literals import Literals
from pytest_cudarepro._isolation.parent.environment import of_network
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._writing.rendering import Code, copy_part, render_part

_LEAST_SECONDS_TO_END = 10
_HOSTS_ITS_OWN_STORE = re.compile(r"""tcp://|MASTER_PORT["']\] = """)


def runner(
    test: Exportable,
    *,
    callee: str,
    cases: Sequence[Sequence[str]],
    extract: Extract,
    literals: Literals,
    libraries: Iterable[str],
) -> Code:
    """The code that calls `callee` with each case's arguments, in every rank.

    The script also prints the versions of `libraries`.
    """
    plan = test.plan
    spec = plan.rank_spec or RankSpec()
    fixtures = [f"{name}={FIXTURES[fixture]}" for name, fixture in test.fixtures.items()]
    calls = [f"{callee}({', '.join([*fixtures, *case])})" for case in cases]
    return render_part(
        "runner.py.jinja",
        spec=spec,
        envs=[literals.variables(env) for env in spec.envs],
        gpus=_gpus_to_choose_from(plan),
        makes_a_group="process_group" in plan.fixtures,
        calls=calls,
        timeout=test.timeout,
        has_a_shared_folder="shared_tmp_path" in plan.fixtures,
        shared_variables=_shared_variables(spec),
        hosts_a_store=_needs_a_store(plan, extract),
        seconds_to_end=max(test.timeout, _LEAST_SECONDS_TO_END),
        launcher=copy_part("launcher.py"),
        libraries=list(libraries),
    )


def _gpus_to_choose_from(plan: Plan) -> int:
    """Over how many GPUs the ranks spread, or 0 if the script need not choose a device."""
    if plan.gpu and (plan.backend == "nccl" or "cuda_device" in plan.fixtures):
        return plan.gpu.count
    return 0


def _shared_variables(spec: RankSpec) -> dict[str, str]:
    """The variables that torchrun gives to all ranks of a host."""
    # The script chooses its port and its store when it runs.
    topology = Topology.on_this_host(spec.ranks, spec.ranks, 0, Path())
    return topology.variables_of_host() | of_network(topology)


def _needs_a_store(plan: Plan, extract: Extract) -> bool:
    """Whether the test may look for the store that torchrun's agent hosts at MASTER_PORT."""
    code = "\n".join(extract.definitions)
    if _HOSTS_ITS_OWN_STORE.search(code):
        return False
    return "MASTER_PORT" in code or "process_group" not in plan.fixtures
