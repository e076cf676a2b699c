"""The scaffold: the start of a new repro, filled in with what a log shows."""

from __future__ import annotations

import keyword
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._diagnosis.verdicts import UNFINISHED
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._util.privacy import secrets_in
from pytest_cudarepro._writing.addresses import Address, slug
from pytest_cudarepro._writing.match_pattern import match
from pytest_cudarepro._writing.paths import create, free_path
from pytest_cudarepro._writing.repro_file import CONTROL, Marker, ReproFile, ReproTest, repro_marker
from pytest_cudarepro._writing.values import as_code
from pytest_cudarepro._writing.variables import relevant_variables

_ON_GPU = (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR, Kind.SANITIZER_FINDING)
_SECONDS_OF_A_HANG = 20
_DISTRIBUTIONS = {
    "pytorch": ("torch",),
    "ao": ("torchao",),
    "audio": ("torchaudio",),
    "vision": ("torchvision",),
    "flash_attention": ("flash_attn",),
    "megatron_lm": ("megatron_core",),
    "pytorch_lightning": ("lightning", "pytorch_lightning"),
    "transformerengine": ("transformer_engine",),
}
"""The distributions of the projects that are installed under another name than their own."""
_DOCSTRING = """\
TODO: the symptom, in one sentence.

Cause (a hypothesis): TODO."""
_NO_ERROR = """\
TODO: fill in `expect`, as no error was found. If the trigger fails, its report names the kind. A
failed assertion is a "wrong-result", and a test that never ends is a "hang"."""
_ONLY_ECHOES = """\
TODO: fill in `expect`. The log shows only what has followed from another process's trouble. If that
process is stuck or finishes early, the kind is "hang". If it fails, expect its own failure."""


@dataclass(frozen=True, kw_only=True)
class LoggedJob:
    """What a log shows of the job that failed."""

    ranks: int
    """The job had at least this many ranks. It is 0 if the log shows none."""
    uses_nccl: bool
    variables: Mapping[str, str]


def write(
    folder: Path, address: Address, name: str | None, found: Failure | None, job: LoggedJob
) -> Path:
    """Write the scaffold into the catalogue `folder`, and return its path."""
    what = slug(name or "")
    if not what:
        what = slug(found.kind.value) if found else "bug"
    path = free_path(folder, address, what)
    create(path, _scaffold(address, found, job).render())
    return path


def _scaffold(address: Address, found: Failure | None, job: LoggedJob) -> ReproFile:
    kind = expected_kind(found)
    pattern = None
    to_fill_in = _ONLY_ECHOES if found else _NO_ERROR
    if found and kind:
        pattern = match(found, secrets_in({**os.environ, **job.variables}))
        to_fill_in = ""

    processes, fixture = _processes(kind, found, job)
    markers = [processes]
    if kind is Kind.SANITIZER_FINDING:
        markers.append(Marker("sanitize"))

    comments = []
    if job.ranks > MAX_RANKS:
        comments.append(f"The job had {job.ranks} ranks, and a test can have {MAX_RANKS}.")
    if library := library_of(address):
        markers.append(Marker("versions", options={library: ">=0"}))
        comments.append(f"TODO: give the oldest release of {library} that can run this test.")

    trigger = ReproTest(
        name="test_trigger",
        marker=repro_marker(address.url, kind, pattern),
        fixture=fixture,
        body=[
            "# Make the calls that fail, and assert what should happen instead.",
            _unfinished("write the trigger"),
        ],
        comment=to_fill_in,
    )
    control = ReproTest(
        name="test_workaround",
        marker=CONTROL,
        fixture=fixture,
        body=[
            "# The nearest calls that work, with the same assertion.",
            _unfinished("write the control"),
        ],
    )
    return ReproFile(
        docstring=_DOCSTRING,
        comment="\n".join(comments),
        markers=markers,
        tests=[trigger, control],
        is_to_be_edited=True,
    )


def expected_kind(found: Failure | None) -> Kind | None:
    """None where the log has no error, or only an echo of one."""
    if found is None or found.kind.is_collateral or found.kind is Kind.STOPPED:
        return None
    is_a_bare_exit = found.kind is Kind.CRASH and found.signal is None
    return None if is_a_bare_exit else found.kind


def _processes(kind: Kind | None, found: Failure | None, job: LoggedJob) -> tuple[Marker, str]:
    """The marker that says in which processes the tests run, and the fixture that they take."""
    options: dict[str, object] = {}
    if variables := relevant_variables(job.variables):
        options["env"] = variables
    may_hang = kind is Kind.HANG or (found is not None and found.kind.is_collateral)
    if may_hang:
        options["timeout"] = _SECONDS_OF_A_HANG

    is_on_gpu = kind is not None and (kind.is_cuda or kind in _ON_GPU)
    is_on_gpu |= found is not None and "GPU coredump" in found.message
    is_in_nccl = found is not None and bool(re.search("(?i)nccl|cuda failure", found.message))
    is_distributed = job.ranks > 0 or may_hang or kind is Kind.RENDEZVOUS_ERROR
    # An error of CUDA needs no peers, unless the log shows that there were some.
    needs_ranks = found is None or is_in_nccl or job.ranks > 1 or (is_distributed and not is_on_gpu)
    if needs_ranks:
        ranks = min(max(job.ranks, 2), MAX_RANKS)
        backend = "gloo"
        if is_in_nccl or is_on_gpu or job.uses_nccl:
            backend = "nccl"
        return Marker("ranks", (ranks,), {"backend": backend, **options}), "process_group"
    isolated = Marker("cuda_isolated", options=options)
    if is_on_gpu:
        return isolated, "cuda_device"
    return isolated, ""


def library_of(address: Address) -> str | None:
    """The project's distribution, if `versions` can take its name."""
    names = _DISTRIBUTIONS.get(address.project, (address.project,))
    installed = filter(of_distribution, names)
    name = next(installed, names[0])
    if not name.isidentifier() or keyword.iskeyword(name):
        return None
    return name


def _unfinished(task: str) -> str:
    """A statement whose error never counts as the bug."""
    message = f"{UNFINISHED}: {task}"
    return f"raise NotImplementedError({as_code(message)})"
