"""The start of a new repro, filled in from a log. Text from outside only ever becomes literals."""

from __future__ import annotations

import json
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
from pytest_cudarepro._plan.markers import VERSION_KEYS
from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._util.privacy import secrets_in
from pytest_cudarepro._writing.addresses import Address, slug
from pytest_cudarepro._writing.match_pattern import match
from pytest_cudarepro._writing.paths import create, free_path
from pytest_cudarepro._writing.variables import relevant_variables

_ON_GPU = (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR, Kind.SANITIZER_FINDING)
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
"""Of the projects that are installed under another name than their repository's."""
ECHOES = (Kind.COLLECTIVE_TIMEOUT, Kind.PEER_LOST)
_ONLY_ECHOES = """\
# TODO: `expect` is a guess. The log shows only ranks that lost another rank or waited for it. This
# test hangs if that rank finishes early or is stuck. If that rank fails, expect its own failure.
"""
_TEMPLATE = '''\
"""TODO: the symptom, in one sentence.

Cause (a hypothesis): TODO.
"""

import pytest

{comment}pytestmark = {marks}


{guess}@pytest.mark.repro(
{arguments})
def test_trigger({fixture}):
    # Make the calls that fail, and assert what should happen instead.
    raise NotImplementedError("{unfinished}: write the trigger")


@pytest.mark.control
def test_workaround({fixture}):
    # The nearest calls that work, with the same assertion.
    raise NotImplementedError("{unfinished}: write the control")
'''


@dataclass(frozen=True, kw_only=True)
class LoggedJob:
    """What is known of the job that failed."""

    ranks: int
    """At least this many. 0 if the log shows none."""
    uses_nccl: bool
    variables: Mapping[str, str]


def write(
    folder: Path, address: Address, name: str | None, found: Failure | None, job: LoggedJob
) -> Path:
    what = slug(name or "") or (slug(found.kind.value) if found else "bug")
    path = free_path(folder, address, what)
    create(path, _render(address, found, job))
    return path


def _render(address: Address, found: Failure | None, job: LoggedJob) -> str:
    # Under the plugin a test's own timeout comes before the library's.
    kind = Kind.WRONG_RESULT if found is None else found.kind
    # A rank that has finished waits for the others there, so they hang and do not lose it.
    kind = Kind.HANG if kind in ECHOES else kind
    arguments = [literal(address.url), f"expect={literal(kind.value)}"]
    if pattern := found and match(found, secrets_in({**os.environ, **job.variables})):
        arguments.append(f"match={literal(pattern)}")
    arguments.append('cause="hypothesis"')
    marks, fixture = _marks(kind, found, job)
    comments = []
    if job.ranks > MAX_RANKS:
        comments.append(f"The job had {job.ranks} ranks, and a test can have {MAX_RANKS}.")
    if library := _library_of(address):
        versions = f'pytest.mark.versions({library}=">=0")'
        if of_distribution(library):
            marks.append(versions)
            comments.append(f"TODO: give the oldest release of {library} that can run this test.")
        else:  # the mark would turn the unfinished tests into skips
            comments.append(f"TODO: if the test calls {library}, install it and add the mark")
            comments.append(f"{versions}, with the oldest release that can run it.")
    return _TEMPLATE.format(
        comment="".join(f"# {line}\n" for line in comments),
        marks=marks[0] if len(marks) == 1 else f"[\n{_one_on_each_line(marks)}]",
        arguments=_one_on_each_line(arguments),
        guess=_ONLY_ECHOES if found and found.kind in ECHOES else "",
        fixture=fixture,
        unfinished=UNFINISHED,
    )


def _one_on_each_line(items: list[str]) -> str:
    return "".join(f"    {item},\n" for item in items)


def _library_of(address: Address) -> str | None:
    """The project's distribution, unless every record has its version anyway."""
    names = _DISTRIBUTIONS.get(address.project, (address.project,))
    name = next(filter(of_distribution, names), names[0])
    if name in VERSION_KEYS or not name.isidentifier() or keyword.iskeyword(name):
        return None
    return name


def _marks(kind: Kind, found: Failure | None, job: LoggedJob) -> tuple[list[str], str]:
    on_gpu = kind.is_cuda or kind in _ON_GPU
    in_nccl = found is not None and bool(re.search("(?i)nccl|cuda failure", found.message))
    in_job = job.ranks > 0 or kind in (Kind.HANG, Kind.RENDEZVOUS_ERROR)
    variables = relevant_variables(job.variables)
    options = [f"env={json.dumps(variables)}"] if variables else []
    options += ["timeout=20"] if kind is Kind.HANG else []
    sanitize = ["pytest.mark.sanitize()"] if kind is Kind.SANITIZER_FINDING else []
    if in_nccl or job.ranks > 1 or (not on_gpu and in_job) or found is None:
        backend = "nccl" if in_nccl or on_gpu or job.uses_nccl else "gloo"
        options = [str(min(max(job.ranks, 2), MAX_RANKS)), f'backend="{backend}"', *options]
        return [f"pytest.mark.ranks({', '.join(options)})", *sanitize], "process_group"
    marks = [f"pytest.mark.cuda_isolated({', '.join(options)})", *sanitize]
    return marks, "cuda_device" if on_gpu else ""


def literal(text: str) -> str:
    return (
        f'r"{text}"' if "\\" in text and '"' not in text and text[-1] != "\\" else json.dumps(text)
    )
