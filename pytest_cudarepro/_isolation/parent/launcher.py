"""Starting the ranks that a request asks for on this host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_cudarepro._isolation.parent import environment
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.pool import Imports, Pool, Source
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.parent.spawn import python_command
from pytest_cudarepro._isolation.parent.store import Store
from pytest_cudarepro._isolation.protocol.messages import Exec, Fork, RankIdentity, Variables
from pytest_cudarepro._isolation.protocol.topology import Topology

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
    host = LocalHost()
    with ExitStack() as on_error:
        on_error.callback(host.close)
        for rank, (imports, source) in sources.items():
            env = dict(spec.envs[rank])
            own = ours[rank] | recorder | dict(target.errand.variables if target.errand else ())
            own = {k: v for k, v in own.items() if k not in env} | dict(devices.lease)
            at_start = own | env | dict(imports.template)
            order: Fork | Exec = Fork("rank")
            if wrappers and source.session:
                python = python_command(_TEMPLATE, "run_fresh_rank", source.session.sys_path)
                order = Exec(wrappers[rank] + python, at_start)
            identity = RankIdentity(
                rank,
                topology,
                spec.backend,
                devices.gpus,
                folder,
                own,
                source.session,
                f"{pool.settings.seed} {target.file.name} {target.key[1]} {request.run} {rank}",
                target.has_group,
                spec.eager,
                rank in spec.may_die,
                spec.has_peers,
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
    errand = request.target.errand
    changed = {k: v for k, v in errand.variables if k in errand.set_by_the_test} if errand else {}
    early = {name for name in changed if environment.may_be_read_natively(name)}
    while True:
        wanted = []
        for rank, own in ours.items():
            env = {name: changed[name] for name in sorted(early)} | dict(request.spec.envs[rank])
            template = pool.template_env(tuple(env.items()), rank)
            wanted.append(Imports(template, tuple((own | env).items()), request.target.files))
        sources = (pool.fresh_sources if fresh else pool.sources)(wanted)
        read = {
            name
            for name in changed.keys() - early
            if any(name in s.variables_read for s in sources)
        }
        if not read:
            return dict(zip(ours, zip(wanted, sources, strict=True), strict=True))
        early |= read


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
