"""Finding compute-sanitizer, and running a program under it."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._diagnosis import sanitizer_log
from pytest_cudarepro._diagnosis.sanitizer_log import Finding
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._isolation.call_target import command_for
from pytest_cudarepro._isolation.guarded import run_guarded
from pytest_cudarepro._isolation.output import tail
from pytest_cudarepro._markers import Sanitize

NONE_FOUND = "none. Install the CUDA toolkit, or run: pip install 'nvidia-cuda-sanitizer-api>=13.5'"
NOT_FOUND = f"needs compute-sanitizer; found {NONE_FOUND}"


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


def find(environ: Mapping[str, str]) -> Path | None:
    if chosen := environ.get("CUDAREPRO_SANITIZER"):
        found = shutil.which(chosen, path=environ.get("PATH"))
        return Path(found).absolute() if found else None
    prefixes = [environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")]
    folders = [
        *environ.get("PATH", "").split(os.pathsep),
        *(Path(prefix, "bin") for prefix in (*prefixes, sys.prefix) if prefix),
        *(path for entry in sys.path for path in sorted(Path(entry).glob("nvidia/cu[0-9]*/bin"))),
        "/usr/local/cuda/bin",
    ]
    found = shutil.which("compute-sanitizer", path=os.pathsep.join(map(str, filter(None, folders))))
    return Path(found).absolute() if found else None


def command(program: Path, settings: Sanitize, log: Path) -> list[str]:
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


def variables(settings: Sanitize) -> dict[str, str]:
    # Within the caching allocator's large blocks, an overrun is in bounds.
    if settings.tool in ("memcheck", "initcheck") and not settings.caching:
        return {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return {}


def run(
    program: Path,
    settings: Sanitize,
    target: Sequence[str | os.PathLike[str]] | Callable[[], object],
    folder: Path,
    timeout: float,
) -> SanitizerResult:
    if isinstance(target, str) or not target:
        raise BadInput(f"sanitizer.run({target!r}): expected a list of arguments, or a function")
    argv = command_for(target, folder) if callable(target) else [os.fspath(each) for each in target]
    log, output_file = folder / "sanitizer.log", folder / "output.log"
    with output_file.open("wb") as output:
        returncode = run_guarded(
            [*command(program, settings, log), *argv],
            {**os.environ, **variables(settings)},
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


def _filter(name: str) -> str:
    return name if name.startswith(("kns=", "kne=", "regex=")) else f"kns={name}"
