"""Starting the ranks that a launch asks for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._isolation import environment
from pytest_cudarepro._isolation.crew import Crew
from pytest_cudarepro._isolation.guarded import python_command
from pytest_cudarepro._isolation.messages import Exec, Fork, Seat
from pytest_cudarepro._isolation.pool import Pool
from pytest_cudarepro._isolation.rank_handle import RankHandle
from pytest_cudarepro._isolation.side_thread import settings_in
from pytest_cudarepro._markers import Env
from pytest_cudarepro._plan import Launch


@dataclass(frozen=True)
class Assignment:
    """Where a launch is to run."""

    files: tuple[Path, ...]
    gpus: tuple[Gpu, ...]
    devices: Env
    """Set before anything is imported, as torch remembers the number of devices."""
    lease: Env
    torch_version: str


def fill(
    crew: Crew,
    pool: Pool,
    launch: Launch,
    assignment: Assignment,
    folder: Path,
    wrapper: Callable[[int], list[str]] | None,
) -> None:
    """Add the ranks to the crew. `wrapper` gives the program to run a rank under, if any."""
    find_sources = pool.fresh_sources if wrapper else pool.sources
    sources = find_sources(launch.envs, assignment.devices, assignment.files)
    for rank, (source, env) in enumerate(zip(sources, launch.envs, strict=True)):
        own = environment.of_rank(launch, rank, assignment.gpus, folder, assignment.torch_version)
        own |= dict(assignment.devices)
        own = {name: value for name, value in own.items() if name not in dict(env)}
        own |= dict(assignment.lease)
        at_start = own | dict(env)
        job: Fork | Exec = Fork("rank")
        if wrapper and source.session:
            module, sys_path = "pytest_cudarepro._isolation.template", source.session.sys_path
            job = Exec(wrapper(rank) + python_command(module, "run_fresh_rank", sys_path), at_start)
        seat = Seat(
            rank, launch.ranks, launch.backend, assignment.gpus, folder, own, source.session
        )
        environ = {**pool.settings.environ, **at_start}
        crew.add(
            pool.spares.take(source.forker) or RankHandle(source.forker, job),
            seat,
            settings_in({k: v for k, v in environ.items() if v is not None}),
        )
