"""A repro that runs a job's own command, and so passes once the job is fixed."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._util.secrets import HIDDEN
from pytest_cudarepro._util.text import one_line
from pytest_cudarepro._writing.addresses import slug
from pytest_cudarepro._writing.command_code import CommandCode
from pytest_cudarepro._writing.rendering import Code
from pytest_cudarepro._writing.repro_file import (
    LINE_WIDTH,
    Marker,
    ReproFile,
    ReproTest,
    repro_marker,
)
from pytest_cudarepro._writing.values import as_code

SCRIPT = re.compile(r"(?:[^\s=]*/)?([\w.-]+\.(?:py|sh))")
"""A word of a command that is a script's path. Its group is the script's name."""
_SHORTEST_TIMEOUT = 300
_ROOM = 3
"""A test may run on a slower machine, and a fixed job goes on past its failure."""
_INDENT = "    "


@dataclass(frozen=True, kw_only=True)
class FailedJob:
    """What one run of a job has shown."""

    command: Sequence[str]
    """It has `HIDDEN` in place of each secret."""
    failure: Failure
    match: str | None
    variables: Mapping[str, str]
    gpus: int
    seconds: float
    """For how long it has run."""
    stall: float | None
    ignore: Sequence[str] = ()
    """The patterns that its sanitizers were given."""


def name_of_job(command: Sequence[str]) -> str:
    """A slug such as `train_job`. A bare `test_train.py` would often clash with a project's own."""
    title = re.sub(r"\.(?:py|sh)$", "", _title(command))
    return slug(f"{title.removesuffix('job')}_job")


def job_repro(job: FailedJob, code: CommandCode, *, url: str) -> ReproFile:
    isolated = Marker("cuda_isolated", options={"timeout": _timeout(job)})
    markers = [isolated.with_variables(job.variables)]
    if tool := job.failure.found_by:
        options = {"ignore": tuple(job.ignore)} if job.ignore else {}
        markers.append(Marker("sanitize", (tool,), options))
    if job.gpus:
        markers.append(Marker("gpu", (job.gpus,)))
    for variable, meaning in code.hidden.items():
        is_unset = Code(f"{as_code(variable)} not in os.environ")
        markers.append(Marker("skipif", (is_unset,), {"reason": f"needs {variable}, {meaning}"}))
    test = ReproTest(
        name="test_job",
        marker=repro_marker(url, job.failure.kind, job.match),
        fixture="job",
        body=_body(code, job.stall),
    )
    return ReproFile(
        docstring=_docstring(job),
        imports=frozenset(code.imports),
        definitions=code.definitions,
        markers=markers,
        tests=[test],
    )


def _title(command: Sequence[str]) -> str:
    """Its first script, or else its last module, or else its program."""
    for word in command:
        if script := SCRIPT.fullmatch(word):
            return script[1]
    modules = [word for option, word in pairwise(command) if option == "-m" and word != HIDDEN]
    if modules:
        return modules[-1]
    return PurePath(command[0]).name


def _timeout(job: FailedJob) -> int:
    seconds = _ROOM * job.seconds + (job.stall or 0)
    whole_minutes = 60 * math.ceil(seconds / 60)
    return max(whole_minutes, _SHORTEST_TIMEOUT)


def _body(code: CommandCode, stall: float | None) -> list[str]:
    lines = [f"command = [{', '.join(code.words)}]"]
    if len(_INDENT + lines[0]) > LINE_WIDTH:
        lines = ["command = [", *(f"{_INDENT}{word}," for word in code.words), "]"]
    arguments = f"command, cwd={code.folder}"
    if stall is not None:
        arguments += f", stall={stall:g}"
    return [*lines, f"job.run({arguments})"]


def _docstring(job: FailedJob) -> str:
    """It has no word of the error's message, which may hold a secret."""
    failure = job.failure
    first_seen = Failure(
        failure.kind, None, signal=failure.signal, location=failure.line, called=failure.called
    )
    symptom = f"The job {_title(job.command)} fails: {first_seen.headline}."
    return f"{one_line(symptom, LINE_WIDTH - 3)}\n\nCause (a hypothesis): {_cause(failure)}."


def _cause(failure: Failure) -> str:
    if failure.process:
        process = re.sub(r" \(pid \d+\)", "", failure.process)
        return f"the failure begins in {one_line(process, 50)}"
    if failure.on_all_ranks:
        return "the failure begins in all ranks alike"
    if failure.rank is not None:
        return f"the failure begins in rank {failure.rank}"
    if failure.difference:
        return "the ranks' calls do not fit together"
    return "no single rank was shown to be at fault"
