"""Starting the ranks that a request asks for on this host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_cudarepro._isolation.parent import environment
from pytest_cudarepro._isolation.parent.fork_server_handle import ForkServer
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.pool import MAX_TEMPLATES, Imports, Pool, Source, Start
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.request import CURRENT_TEST, PickledHarnessCall, RunRequest
from pytest_cudarepro._isolation.parent.spawn import python_command
from pytest_cudarepro._isolation.parent.store import Store
from pytest_cudarepro._isolation.protocol.messages import (
    EVERY_VARIABLE,
    Exec,
    Fork,
    RankIdentity,
    Variables,
)
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._util.unpatched import os

_TEMPLATE = "pytest_cudarepro._isolation.child.template"


def start(
    pool: Pool,
    request: RunRequest,
    folder: Path,
    wrappers: Sequence[list[str]],
    stream: Callable[[str], None] | None,
) -> LocalHost:
    """`wrappers` has the program to run each rank under, or is empty."""
    spec, target, devices, share = request.spec, request.target, request.devices, request.share
    topology = _topology(pool, request, folder)
    ours = {
        rank: environment.of_rank(spec, rank, devices.gpus, topology, pool.settings.environ)
        | dict(devices.visibility)
        for rank, host in enumerate(topology.hosts)
        if host == (share.host if share else 0)
    }
    sources = _sources(pool, request, ours, fresh=bool(wrappers))
    torch_version = request.interpreter.torch_version
    recorder = environment.flight_recorder(folder, torch_version) if spec.has_peers else {}
    seed = f"{pool.settings.seed} {target.file.name} {target.key[1]} {request.run}"
    host = LocalHost()
    with ExitStack() as on_error:
        on_error.callback(host.close)
        for rank, (imports, source) in sources.items():
            env = dict(spec.envs[rank])
            changed = {k: v for k, v in _changed_by(target.harness_call).items() if k not in env}
            own = {k: v for k, v in (ours[rank] | recorder).items() if k not in env | changed}
            own |= dict(devices.lease)
            at_start = changed | own | env | dict(imports.template.env)
            order: Fork | Exec = Fork("rank")
            if wrappers and source.session:
                python = python_command(_TEMPLATE, "run_fresh_rank", source.session.sys_path)
                order = Exec(wrappers[rank] + python, at_start)
            identity = RankIdentity(
                rank=rank,
                topology=topology,
                backend=spec.backend,
                gpus=devices.gpus,
                folder=folder,
                variables=own,
                inherited={k: v for k, v in changed.items() if (k, v) not in imports.variables},
                session=source.session,
                seed=f"{seed} {rank}",
                run=request.run,
                eager=spec.eager,
                may_die=rank in spec.may_die,
                has_peers=spec.has_peers,
                ends_whole=bool(wrappers) or not pool.settings.fast_path,
            )
            handle = pool.preforked.take(source.server) or RankHandle(source.server, order)
            host.add(handle)
            environ = {k: v for k, v in (pool.settings.environ | at_start).items() if v is not None}
            handle.start(identity, environ, stream)
        if spec.has_peers and not share:
            host.add_store(Store(pool.port.listen(), host.ranks[0].server.template))
        on_error.pop_all()
    return host


def _sources(
    pool: Pool, request: RunRequest, ours: dict[int, Variables], *, fresh: bool
) -> dict[int, tuple[Imports, Source]]:
    """What another harness's set-up has set is put off until after the fork, unless it is read.

    Such values often differ for each test, and each would otherwise cost a template.
    """
    harness_call = request.target.harness_call
    changed = _changed_by(harness_call)
    changed.pop(CURRENT_TEST, None)
    for_template = {k: v for k, v in changed.items() if environment.may_be_read_natively(k)}
    for_imports = dict(harness_call.on_import if harness_call else ())
    while True:
        wanted = []
        for rank, own in ours.items():
            env = dict(request.spec.envs[rank])
            start = pool.start_of(tuple((for_template | env).items()), rank, request.draw)
            variables = tuple((own | for_imports | for_template | env).items())
            spawn = harness_call.spawns[rank] if harness_call else None
            wanted.append(Imports(start, variables, request.target.files, spawn))
        later = _later_starts(pool, request, for_template, list(ours))
        sources = pool.fresh_sources(wanted) if fresh else pool.sources(wanted, later)
        given = for_imports | for_template
        late = {k: v for k, v in changed.items() if (k, v) not in given.items()}
        missed_by_imports = _missed(late, [source.server for source in sources])
        late = {k: v for k, v in changed.items() if k not in for_template}
        missed_by_template = _missed(late, [source.server.template for source in sources])
        if not (missed_by_imports or missed_by_template):
            return dict(zip(ours, zip(wanted, sources, strict=True), strict=True))
        for_imports |= missed_by_imports
        for_template |= missed_by_template


def _later_starts(
    pool: Pool, request: RunRequest, changed: Variables, ranks: list[int]
) -> list[Start]:
    """The templates of the next repeats, as far as there are spare cores to start them on."""
    at_once = min(len(os.sched_getaffinity(0)), MAX_TEMPLATES) // len(ranks)
    return [
        pool.start_of(tuple((changed | dict(request.spec.envs[rank])).items()), rank, draw)
        for draw in range(request.draw + 1, min(request.draw + at_once, request.last_draw + 1))
        for rank in ranks
    ]


def _changed_by(harness_call: PickledHarnessCall | None) -> Variables:
    return dict(harness_call.variables if harness_call else ())


def _missed(variables: Variables, servers: list[ForkServer]) -> Variables:
    """Those of the variables that the servers' imports have used with another value."""
    used = [server.ready.variables_used for server in servers if server.ready]
    return {
        name: value
        for name, value in variables.items()
        if any(
            (name in each or EVERY_VARIABLE in each) and each.get(name) != value for each in used
        )
    }


def _topology(pool: Pool, request: RunRequest, folder: Path) -> Topology:
    spec, gpus, share = request.spec, request.devices.gpus, request.share
    places = len(gpus) if environment.shares_gpus(spec, gpus) else spec.ranks_per_host
    if share:
        return Topology.on_hosts(
            spec.ranks,
            spec.hosts,
            places,
            share.address,
            share.port,
            share.prefix,
            is_one_machine=share.is_one_machine,
        )
    port = pool.port.number if spec.has_peers else 0
    return Topology.on_this_host(spec.ranks, places, port, folder / "store")
