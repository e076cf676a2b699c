"""The fixtures. Each short name stands for `cudarepro_<name>`, so that a project can take it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import pytest

from pytest_cudarepro._items.usage import OWN_GPUS, OWN_JOB
from pytest_cudarepro._plan.names import RANK_PLUGIN

if TYPE_CHECKING:
    import torch

    from pytest_cudarepro._execution.sanitizer import SanitizerResult
    from pytest_cudarepro._hardware.inventory import Gpu
    from pytest_cudarepro._isolation.child.rank import Rank
    from pytest_cudarepro._isolation.child.running.pytest_runner import PytestRunner
    from pytest_cudarepro._jobs.job import Job

__all__ = ["ProcessGroup", "Sanitizer"]


class ProcessGroup(NamedTuple):
    """The value of the fixture `process_group`: a rank's place in its default group."""

    rank: int
    world_size: int
    backend: str
    device: torch.device
    group: torch.distributed.ProcessGroup


class Sanitizer:
    """The value of the fixture `sanitizer`. Each run gets a new folder for its log."""

    def __init__(self, program: Path, folder: Callable[[], Path]) -> None:
        self._program = program
        self._folder = folder

    def run(
        self,
        target: Sequence[str | os.PathLike[str]] | Callable[[], object],
        tool: str = "memcheck",
        *,
        timeout: float = 300,
        **settings: object,
    ) -> SanitizerResult:
        """Run a command, or a function of a module, under compute-sanitizer.

        `settings` are the other arguments of the `sanitize` marker.
        """
        from pytest_cudarepro._execution import sanitizer
        from pytest_cudarepro._plan import markers
        from pytest_cudarepro._util.errors import BadInput

        as_mark = markers.Mark(name="sanitizer.run", args=(tool,), kwargs=settings)
        checked = markers.read(as_mark, markers.sanitize)
        if checked.own or checked.compute is None:
            raise BadInput(f"sanitizer.run(tool={tool!r}): it runs only compute-sanitizer's tools")
        return sanitizer.run(self._program, checked.compute, target, self._folder(), timeout)


# A child's session is the life of the child. That scope lets fixtures of any scope use these,
# lets tests with reuse=True share them, and keeps Hypothesis's health check quiet.


@pytest.fixture(scope="session")
def cudarepro_process_group(pytestconfig: pytest.Config) -> ProcessGroup:
    """An initialised default group: .rank, .world_size, .backend, .device and .group."""
    runner = _runner(pytestconfig)
    if runner is None or runner.rank.identity.backend is None:
        _too_late("process_group", "ranks(n)")
    import torch
    import torch.distributed as dist

    identity = runner.rank.identity
    backend = runner.rank.identity.backend
    if not (dist.is_available() and dist.is_backend_available(backend)):
        name = backend.replace("nccl", "NCCL")
        pytest.skip(f"needs a torch with {name}; found {torch.__version__}")
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", identity.device_index)
    return ProcessGroup(
        rank=identity.rank,
        world_size=identity.topology.world_size,
        backend=backend,
        device=device,
        group=runner.make_group(),
    )


@pytest.fixture
def cudarepro_shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """One temporary folder for all ranks of the test."""
    if rank := _rank(request.config):
        folder = rank.test.folder / "shared"
        folder.mkdir(parents=True, exist_ok=True)
        return folder
    return Path(request.getfixturevalue("tmp_path"))


@pytest.fixture(scope="session")
def cudarepro_launch_blocking(pytestconfig: pytest.Config) -> None:
    """A fresh process started with CUDA_LAUNCH_BLOCKING=1."""
    if _rank(pytestconfig) is None or os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        _too_late("launch_blocking", "usefixtures('launch_blocking')")


@pytest.fixture(scope="session")
def cudarepro_gpus(pytestconfig: pytest.Config) -> tuple[Gpu, ...]:
    """The test's GPUs: .index, .uuid, .name, .capability and .memory_bytes."""
    gpus = pytestconfig.stash.get(OWN_GPUS, ())
    if rank := _rank(pytestconfig):
        gpus = rank.identity.gpus
    if not gpus:
        _too_late("gpus", "gpu")
    return gpus


@pytest.fixture(scope="session")
def cudarepro_cuda_device(pytestconfig: pytest.Config, cudarepro_gpus: object) -> torch.device:
    """The torch.device of the test, or of this rank."""
    import torch

    index = 0
    if rank := _rank(pytestconfig):
        index = rank.identity.device_index
    device = torch.device("cuda", index)
    if index != 0 and torch.cuda.is_available():
        torch.cuda.set_device(device)
    return device


@pytest.fixture(scope="session")
def cudarepro_sanitizer(tmp_path_factory: pytest.TempPathFactory) -> Sanitizer:
    """.run(argv or callable, tool=...) under compute-sanitizer, for .findings and .clean."""
    from pytest_cudarepro._hardware.machine import NO_SANITIZER, Machine

    program = None
    if sys.platform == "linux":
        program = Machine(os.environ).find_sanitizer()
    if program is None:
        pytest.skip(f"needs compute-sanitizer; found {NO_SANITIZER}")
    return Sanitizer(program, lambda: tmp_path_factory.mktemp("sanitizer"))


@pytest.fixture
def cudarepro_job(request: pytest.FixtureRequest) -> Iterator[Job]:
    """.run(command) to its end, or .start(command) as a server, with every process watched."""
    __tracebackhide__ = True
    from pytest_cudarepro._jobs.job import Job

    rank = _rank(request.config)
    if rank is None:
        _too_late("job", "usefixtures('job')")
    job = Job(rank.folder_of_children, rank.process, request.path)
    request.node.stash[OWN_JOB] = job
    yield job
    del request.node.stash[OWN_JOB]
    job.close()


@pytest.fixture
def job(cudarepro_job: Job) -> Job:
    """See cudarepro_job."""
    return cudarepro_job


@pytest.fixture(scope="session")
def process_group(cudarepro_process_group: ProcessGroup) -> ProcessGroup:
    """See cudarepro_process_group."""
    return cudarepro_process_group


@pytest.fixture
def shared_tmp_path(cudarepro_shared_tmp_path: Path) -> Path:
    """See cudarepro_shared_tmp_path."""
    return cudarepro_shared_tmp_path


@pytest.fixture(scope="session")
def launch_blocking(cudarepro_launch_blocking: None) -> None:
    """See cudarepro_launch_blocking."""


@pytest.fixture(scope="session")
def gpus(cudarepro_gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """See cudarepro_gpus."""
    return cudarepro_gpus


@pytest.fixture(scope="session")
def cuda_device(cudarepro_cuda_device: torch.device) -> torch.device:
    """See cudarepro_cuda_device."""
    return cudarepro_cuda_device


@pytest.fixture(scope="session")
def sanitizer(cudarepro_sanitizer: Sanitizer) -> Sanitizer:
    """See cudarepro_sanitizer."""
    return cudarepro_sanitizer


def _runner(config: pytest.Config) -> PytestRunner | None:
    return getattr(config.pluginmanager.get_plugin(RANK_PLUGIN), "runner", None)


def _rank(config: pytest.Config) -> Rank | None:
    runner = _runner(config)
    if runner is None:
        return None
    return runner.rank


def _too_late(fixture: str, marker: str) -> NoReturn:
    pytest.fail(
        f"{fixture} was requested too late to plan for it; make it an argument of the test or of"
        f" one of its fixtures, or add @pytest.mark.{marker}",
        pytrace=False,
    )
