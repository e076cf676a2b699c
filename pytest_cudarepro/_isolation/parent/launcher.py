"""Starting the ranks that a request asks for on this host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._isolation.parent import environment
from pytest_cudarepro._isolation.parent.fork_server_handle import ForkServer
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.pool import Pool, RankOrigin
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.request import CURRENT_TEST, RunRequest
from pytest_cudarepro._isolation.parent.spawn import python_command
from pytest_cudarepro._isolation.parent.start_up import Imports, TemplateKey
from pytest_cudarepro._isolation.parent.store import Store
from pytest_cudarepro._isolation.parent.template_cache import MAX_TEMPLATES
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
    """Fork this host's ranks and tell each who it is, without waiting for it to be ready.

    `wrappers` has the program to run each rank under, or is empty. `stream`, if given, shows the
    ranks' output as it comes.
    """
    spec = request.spec
    target = request.target
    topology = _topology(pool, request, folder)
    on_import = _variables_on_import(pool, request, topology)
    origins = _find_origins(pool, request, on_import, fresh=bool(wrappers))
    recorder: Variables = {}
    if spec.has_peers:
        recorder = environment.flight_recorder(folder, request.interpreter.torch_version)
    seed = f"{pool.settings.seed} {target.file.name} {target.key[1]} {request.run}"

    host = LocalHost()
    with ExitStack() as on_error:
        on_error.callback(host.close)
        host.let_children_record(folder / names.OF_A_TEST)
        if spec.own_tools:
            asked.ask(folder / names.OF_A_TEST, spec.own_tools)
        for rank, origin in origins.items():
            # The test's `env` wins over what its harness has set, and that over the plugin's own.
            env = dict(spec.envs[rank])
            of_harness = _without(_set_by_harness(request), env)
            own = _without(on_import[rank] | recorder, env | of_harness)
            own.update(request.devices.lease)
            at_start = of_harness | own | env | dict(origin.imports.template.env)

            order: Fork | Exec = Fork("rank")
            if wrappers and origin.invocation:
                python = python_command(_TEMPLATE, "run_fresh_rank", origin.invocation.sys_path)
                order = Exec(argv=wrappers[rank] + python, variables=at_start)
            identity = RankIdentity(
                rank=rank,
                topology=topology,
                backend=spec.backend,
                gpus=request.devices.gpus,
                folder=folder,
                variables=own,
                inherited=_differing(of_harness, dict(origin.imports.variables)),
                session=origin.invocation,
                seed=f"{seed} {rank}",
                run=request.run,
                eager=spec.eager,
                may_die=rank in spec.may_die,
                has_peers=spec.has_peers,
                ends_whole=bool(wrappers) or not pool.settings.fast_path,
            )
            handle = pool.preforked.take(origin.server)
            if handle is None:
                handle = RankHandle(origin.server, order)
            host.add(handle)
            variables = pool.settings.environ | at_start
            environ = {name: value for name, value in variables.items() if value is not None}
            handle.start(identity, environ, stream)
        # On several hosts, the store is torchrun's.
        if spec.has_peers and not request.share:
            host.add_store(Store(pool.port.listen(), host.ranks[0].server.template))
        on_error.pop_all()
    return host


def _topology(pool: Pool, request: RunRequest, folder: Path) -> Topology:
    spec = request.spec
    places = spec.ranks_per_host
    if environment.shares_gpus(spec, request.devices.gpus):
        places = len(request.devices.gpus)
    if share := request.share:
        return Topology.on_hosts(
            ranks=spec.ranks,
            hosts=spec.hosts,
            places=places,
            address=share.address,
            port=share.port,
            prefix=share.prefix,
            is_one_machine=share.is_one_machine,
        )
    port = 0
    if spec.has_peers:
        port = pool.port.number
    return Topology.on_this_host(ranks=spec.ranks, places=places, port=port, store=folder / "store")


def _variables_on_import(
    pool: Pool, request: RunRequest, topology: Topology
) -> dict[int, Variables]:
    """For each rank on this host, the plugin's variables that are set before its imports."""
    this_host = 0
    if request.share:
        this_host = request.share.host
    devices = request.devices
    by_rank = {}
    for rank, host in enumerate(topology.hosts):
        if host != this_host:
            continue
        variables = environment.of_rank(
            request.spec, rank, devices.gpus, topology, inherited=pool.settings.environ
        )
        by_rank[rank] = variables | dict(devices.visibility)
    return by_rank


def _find_origins(
    pool: Pool, request: RunRequest, on_import: dict[int, Variables], *, fresh: bool
) -> dict[int, RankOrigin]:
    """A ready server for each rank in `on_import`.

    The variables that another harness's set-up has set often differ for each test, and each value
    would cost a template. So they are put off until after the fork. If the imports of a template or
    a collector turn out to have read one, it is set earlier, and the servers are asked for again.
    """
    of_harness = _set_by_harness(request)
    of_harness.pop(CURRENT_TEST, None)
    for_template: Variables = {}
    for name, value in of_harness.items():
        if environment.may_be_read_unnoticed(name):
            for_template[name] = value
    for_imports: Variables = {}
    if harness_call := request.target.harness_call:
        for_imports.update(harness_call.on_import)

    while True:
        wanted = []
        for rank, own in on_import.items():
            variables = own | for_imports | for_template | dict(request.spec.envs[rank])
            spawn = None
            if harness_call:
                spawn = harness_call.spawns[rank]
            imports = Imports(
                template=_template_key(pool, request, for_template, rank=rank, draw=request.draw),
                variables=tuple(variables.items()),
                files=request.target.files,
                spawn=spawn,
            )
            wanted.append(imports)
        if fresh:
            origins = pool.fresh_origins(wanted)
        else:
            later = _templates_of_next_repeats(pool, request, for_template, list(on_import))
            origins = pool.origins(wanted, later)

        servers = [origin.server for origin in origins]
        missed_by_imports = _missed(_differing(of_harness, for_imports | for_template), servers)
        templates = [server.template for server in servers]
        missed_by_template = _missed(_without(of_harness, for_template), templates)
        if not missed_by_imports and not missed_by_template:
            return dict(zip(on_import, origins, strict=True))
        for_imports |= missed_by_imports
        for_template |= missed_by_template


def _template_key(
    pool: Pool, request: RunRequest, of_harness: Variables, *, rank: int, draw: int
) -> TemplateKey:
    variables = of_harness | dict(request.spec.envs[rank])
    harness_call = request.target.harness_call
    is_plain = harness_call is not None and harness_call.spawns[rank].is_plain
    return pool.template_key(env=tuple(variables.items()), rank=rank, draw=draw, is_plain=is_plain)


def _templates_of_next_repeats(
    pool: Pool, request: RunRequest, of_harness: Variables, ranks: list[int]
) -> list[TemplateKey]:
    """The templates to start ahead of their time, as far as there are spare cores for them."""
    cores = len(os.sched_getaffinity(0))
    draws_at_once = min(cores, MAX_TEMPLATES) // len(ranks)
    last_draw = min(request.draw + draws_at_once - 1, request.last_draw)
    keys = []
    for draw in range(request.draw + 1, last_draw + 1):
        for rank in ranks:
            keys.append(_template_key(pool, request, of_harness, rank=rank, draw=draw))
    return keys


def _set_by_harness(request: RunRequest) -> Variables:
    """The variables that an adopted test has changed in the parent."""
    harness_call = request.target.harness_call
    if harness_call is None:
        return {}
    return dict(harness_call.variables)


def _missed(variables: Variables, servers: Sequence[ForkServer]) -> Variables:
    """Those of the variables that the servers' imports have used with another value."""
    missed: Variables = {}
    for name, value in variables.items():
        for server in servers:
            if server.ready is None:
                continue
            used = server.ready.variables_used
            was_read = name in used or EVERY_VARIABLE in used
            if was_read and used.get(name) != value:
                missed[name] = value
    return missed


def _without(variables: Variables, others: Variables) -> Variables:
    """Those of the variables that `others` does not name."""
    return {name: value for name, value in variables.items() if name not in others}


def _differing(variables: Variables, others: Variables) -> Variables:
    """Those of the variables that `others` does not have with the same value."""
    return {name: value for name, value in variables.items() if (name, value) not in others.items()}
