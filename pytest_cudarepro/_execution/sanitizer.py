"""Running ranks or a program under compute-sanitizer, and what its logs make of a result."""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_cudarepro._compat.pytest_api import Phase
from pytest_cudarepro._execution.result import RunResult
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.parent.output import tail
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.parent.spawn import python_command, run_guarded
from pytest_cudarepro._plan.markers import Sanitize
from pytest_cudarepro._tools import sanitizer_log
from pytest_cudarepro._tools.sanitizer_log import SanitizerFinding, SanitizerLog
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks

_MOST_FINDINGS = 50


@dataclass(frozen=True, kw_only=True)
class SanitizerResult:
    """What came of running a program under compute-sanitizer."""

    findings: tuple[SanitizerFinding, ...]
    unchecked: str | None
    """Why the tool's silence proves nothing, if it does not."""
    returncode: int
    output: str
    log: Path

    @property
    def clean(self) -> bool:
        return self.returncode == 0 and not self.findings and self.unchecked is None


def _command(program: Path, settings: Sanitize, log: Path) -> list[str]:
    """What to put before the target's own command line."""
    # The tool only warns about a missing file, and then reports what was to be suppressed.
    if settings.suppressions and not os.path.isfile(settings.suppressions):
        raise BadInput(f"sanitize(suppressions={settings.suppressions!r}): there is no such file")
    command = [
        str(program),
        *("--tool", settings.tool),
        *("--log-file", str(log).replace("%", "%%")),
        *("--target-processes", "all"),
        # Importing torch can outlast the default wait for the first CUDA call.
        *("--launch-timeout", "0"),
        # NCCL and Triton probe with calls that fail by design.
        *("--report-api-errors", "no"),
    ]
    for name in settings.kernels:
        command += ["--kernel-name", _filter(name)]
    for name in settings.exclude_kernels:
        command += ["--kernel-name-exclude", _filter(name)]
    if settings.suppressions:
        command += ["--suppressions", settings.suppressions]
    return command


def _variables(settings: Sanitize) -> dict[str, str]:
    # Within the caching allocator's large blocks, an overrun is in bounds.
    if settings.tool in ("memcheck", "initcheck") and not settings.caching:
        return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return {}


def wrap(request: RunRequest, folder: Path) -> tuple[RunRequest, list[list[str]]]:
    """The request with the tool's variables, and the command to run each rank under, if any."""
    spec = request.spec
    settings = spec.sanitize
    if settings is None:
        return request, []
    program = request.interpreter.sanitizer
    assert program is not None
    for name, value in _variables(settings).items():
        spec = spec.with_variable(name, value)
    if settings.suppressions:
        beside_the_test = request.target.file.parent / settings.suppressions
        settings = replace(settings, suppressions=str(beside_the_test))
    commands = [_command(program, settings, _log_of(rank, folder)) for rank in range(spec.ranks)]
    return replace(request, spec=spec), commands


def apply_logs(result: RunResult, test_file: Path) -> None:
    """Fail the test for a finding, or for a log which shows that the tool checked nothing."""
    assert result.folder is not None
    phases = result.phases
    logs = [sanitizer_log.read(_log_of(rank, result.folder)) for rank in range(result.ranks)]
    unchecked = []
    for rank, log in enumerate(logs):
        if log.unchecked:
            unchecked.append(f"compute-sanitizer did not check rank {rank}: {log.unchecked}")
    found = _first_finding(logs, result.folder, test_file)
    if found is None and not unchecked:
        return

    when: Phase = "setup"
    if "call" in phases:
        when = "call"
    phase = phases[when]
    if found:
        found = found.noting(*unchecked)
        if phase.failure:
            found = found.outweighing(phase.failure)
        phases[when] = replace(phase, failure=found)
    elif phase.passed:
        phases[when] = replace(phase, error="\n".join(unchecked))
    elif phase.failure and any(log.refused_the_device for log in logs):
        # Where the tool refuses the device, CUDA's calls fail too, whatever the test does.
        error = "\n".join([*unchecked, f"then {phase.failure.summary}"])
        phases[when] = replace(phase, failure=None, error=error)
    elif phase.failure:
        phases[when] = replace(phase, failure=phase.failure.noting(*unchecked))

    # The tool's own exit code says the same again.
    teardown = phases.get("teardown")
    if teardown and teardown.failure and teardown.failure.exit_code is not None:
        phases["teardown"] = replace(teardown, failure=None)


def run(
    program: Path,
    settings: Sanitize,
    target: Sequence[str | os.PathLike[str]] | Callable[[], object],
    folder: Path,
    timeout: float,
) -> SanitizerResult:
    """Run a command or a function under the tool, with its files in the private `folder`."""
    if isinstance(target, str) or not target:
        raise BadInput(f"sanitizer.run({target!r}): expected a list of arguments, or a function")
    if callable(target):
        argv = _command_for(target, folder)
    else:
        argv = [os.fspath(argument) for argument in target]
    log = folder / "sanitizer.log"
    output_file = folder / "output.log"
    with output_file.open("wb") as output:
        returncode = run_guarded(
            [*_command(program, settings, log), *argv],
            {**os.environ, **_variables(settings)},
            output,
            timeout,
        )
    logged = sanitizer_log.read(log)
    unchecked = logged.unchecked
    if returncode is None:
        unchecked = f"timeout after {timeout:g} s"
        returncode = -9  # it was ended by SIGKILL
    return SanitizerResult(
        findings=logged.findings,
        unchecked=unchecked,
        returncode=returncode,
        output=tail(output_file),
        log=log,
    )


def _log_of(rank: int, folder: Path) -> Path:
    return folder / f"rank{rank}.sanitizer"


def _first_finding(logs: Sequence[SanitizerLog], folder: Path, test_file: Path) -> Failure | None:
    """The first finding of the lowest rank as a failure, with a list of all findings under it."""
    findings: list[tuple[int, SanitizerFinding]] = []
    ranks_by_finding: dict[str, list[int]] = {}
    for rank, log in enumerate(logs):
        for finding in log.findings:
            findings.append((rank, finding))
            ranks_by_finding.setdefault(str(finding), []).append(rank)
    if not findings:
        return None
    first_rank, first = findings[0]
    location = first.source
    if not location:
        # Released kernels, such as torch's, carry no line numbers.
        location = first.launch_in(test_file)
    notes = ["findings:"]
    for summary, ranks in list(ranks_by_finding.items())[:_MOST_FINDINGS]:
        notes.append(f"  {name_ranks(ranks)}: {summary}")
    notes.append(f"log: {_log_of(first_rank, folder)}")
    return Failure(
        Kind.SANITIZER_FINDING,
        first_rank,
        location=location,
        message=str(first),
        text="\n".join(finding.text for _, finding in findings),
        variety=first.kind,
        notes=tuple(notes),
    )


def _filter(name: str) -> str:
    """A kernel's name as the tool's filter. A bare name matches as a substring."""
    if name.startswith(("kns=", "kne=", "regex=")):
        return name
    return f"kns={name}"


def _command_for(target: Callable[[], object], folder: Path) -> list[str]:
    """A command that calls `target`. `folder` must be private, as it gets the call's pickle."""
    try:
        pickled = pickle.dumps(target)
    except Exception as error:
        raise BadInput(
            f"cannot pass {target!r} to a fresh interpreter ({error}); use a function at the top"
            " of a module, or a functools.partial of one, or mark the test with sanitize"
        ) from None
    (folder / "call.pickle").write_bytes(pickled)
    function = target
    if isinstance(target, functools.partial):
        function = target.func
    module = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    python = python_command("pytest_cudarepro._isolation.child.call_target", "main", sys.path)
    return [*python, str(folder / "call.pickle"), module, file]
