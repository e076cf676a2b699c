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
from pytest_cudarepro._execution.result import PhaseResult, RunResult
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._isolation.parent.output import tail
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.parent.spawn import python_command, run_guarded
from pytest_cudarepro._plan.markers import Sanitize
from pytest_cudarepro._tools import sanitizer_log
from pytest_cudarepro._tools.sanitizer_log import Finding, SanitizerLog
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks


@dataclass(frozen=True)
class SanitizerResult:
    findings: tuple[Finding, ...]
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
    return [
        str(program),
        *("--tool", settings.tool),
        *("--log-file", str(log).replace("%", "%%")),
        *("--target-processes", "all"),
        # Importing torch can outlast the default wait for the first CUDA call.
        *("--launch-timeout", "0"),
        # NCCL and Triton probe with calls that fail by design.
        *("--report-api-errors", "no"),
        *(arg for name in settings.kernels for arg in ("--kernel-name", _filter(name))),
        *(
            arg
            for name in settings.exclude_kernels
            for arg in ("--kernel-name-exclude", _filter(name))
        ),
        *(("--suppressions", settings.suppressions) if settings.suppressions else ()),
    ]


def _variables(settings: Sanitize) -> dict[str, str]:
    # Within the caching allocator's large blocks, an overrun is in bounds.
    if settings.tool in ("memcheck", "initcheck") and not settings.caching:
        return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return {}


def wrap(request: RunRequest, folder: Path) -> tuple[RunRequest, list[list[str]]]:
    """The request with the tool's variables, and the command to run each rank under, if any."""
    spec, settings, program = request.spec, request.spec.sanitize, request.interpreter.sanitizer
    if settings is None:
        return request, []
    assert program is not None
    for name, value in _variables(settings).items():
        spec = spec.with_variable(name, value)
    if settings.suppressions:
        beside_the_test = request.target.file.parent / settings.suppressions
        settings = replace(settings, suppressions=str(beside_the_test))
    commands = [_command(program, settings, _log_of(rank, folder)) for rank in range(spec.ranks)]
    return replace(request, spec=spec), commands


def apply_logs(result: RunResult, test_file: Path) -> None:
    """A finding fails the test. So does a log which shows that the tool checked nothing."""
    assert result.folder is not None
    phases = result.phases
    logs = [sanitizer_log.read(_log_of(rank, result.folder)) for rank in range(result.ranks)]
    when: Phase = "call" if "call" in phases else "setup"
    phase = phases[when]
    unchecked = [
        f"compute-sanitizer did not check rank {rank}: {log.unchecked}"
        for rank, log in enumerate(logs)
        if log.unchecked
    ]
    if found := _first_finding(logs, result.folder, test_file):
        found = found.noting(*unchecked)
        phases[when] = replace(
            phase, failure=found.outweighing(phase.failure) if phase.failure else found
        )
    elif unchecked and phase.passed:
        phases[when] = replace(phase, error="\n".join(unchecked))
    elif unchecked and phase.failure:
        # Where the tool refuses the device, CUDA's calls fail too, whatever the test does.
        if any(log.refused_the_device for log in logs):
            error = "\n".join([*unchecked, f"then {phase.failure.summary}"])
            phases[when] = replace(phase, failure=None, error=error)
        else:
            phases[when] = replace(phase, failure=phase.failure.noting(*unchecked))
    at_exit = phases.get("teardown", PhaseResult()).failure
    # The tool's own exit code says the same again.
    if (found or unchecked) and at_exit and at_exit.exit_code is not None:
        phases["teardown"] = replace(phases["teardown"], failure=None)


def run(
    program: Path,
    settings: Sanitize,
    target: Sequence[str | os.PathLike[str]] | Callable[[], object],
    folder: Path,
    timeout: float,
) -> SanitizerResult:
    if isinstance(target, str) or not target:
        raise BadInput(f"sanitizer.run({target!r}): expected a list of arguments, or a function")
    argv = (
        _command_for(target, folder) if callable(target) else [os.fspath(each) for each in target]
    )
    log, output_file = folder / "sanitizer.log", folder / "output.log"
    with output_file.open("wb") as output:
        returncode = run_guarded(
            [*_command(program, settings, log), *argv],
            {**os.environ, **_variables(settings)},
            output,
            timeout,
        )
    findings = sanitizer_log.read(log)
    unchecked = findings.unchecked if returncode is not None else f"timeout after {timeout:g} s"
    return SanitizerResult(
        findings.findings,
        unchecked,
        -9 if returncode is None else returncode,
        tail(output_file),
        log,
    )


def _log_of(rank: int, folder: Path) -> Path:
    return folder / f"rank{rank}.sanitizer"


def _first_finding(logs: Sequence[SanitizerLog], folder: Path, test_file: Path) -> Failure | None:
    findings = [(rank, each) for rank, log in enumerate(logs) for each in log.findings]
    if not findings:
        return None
    rank, first = findings[0]
    text = "\n".join(each.text for _, each in findings)
    ranks_of: dict[str, list[int]] = {}
    for other, each in findings:
        ranks_of.setdefault(str(each), []).append(other)
    # Released kernels, such as torch's, carry no line numbers.
    location = first.source or first.launch_in(test_file)
    failure = Failure(Kind.SANITIZER_FINDING, rank, location, str(first), text, variety=first.kind)
    return failure.noting(
        "findings:",
        *(f"  {name_ranks(ranks)}: {each}" for each, ranks in list(ranks_of.items())[:50]),
        f"log: {_log_of(rank, folder)}",
    )


def _filter(name: str) -> str:
    return name if name.startswith(("kns=", "kne=", "regex=")) else f"kns={name}"


def _command_for(target: Callable[[], object], folder: Path) -> list[str]:
    """`folder` must be private, as the call is passed in a pickle there."""
    try:
        pickled = pickle.dumps(target)
    except Exception as error:
        raise BadInput(
            f"cannot pass {target!r} to a fresh interpreter ({error}); use a function at the top"
            " of a module, or a functools.partial of one, or mark the test with sanitize"
        ) from None
    (folder / "call.pickle").write_bytes(pickled)
    function = target.func if isinstance(target, functools.partial) else target
    module = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    python = python_command("pytest_cudarepro._isolation.child.call_target", "main", sys.path)
    return [*python, str(folder / "call.pickle"), module, file]
