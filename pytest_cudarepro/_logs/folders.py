"""Finding the logs in a folder, and which of them belong to one run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_cudarepro._logs.cause import triage
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._util.text import in_natural_order

_NO_LOG = re.compile(
    r"(?i)\.(?:pt|pth|bin|ckpt|safetensors|distcp|npy|npz|pkl|pickle|gguf|onnx|h5|arrow|parquet"
    r"|notes|calls|ops|stopped|idx|so|o|zip|tar|tgz|pyc|wandb|core|dump|py|sh|sbatch|ipynb|md|rst|html|diff|patch|c|cc|cpp|cu|cuh|h)$"
    r"|/(?:core(?:[.-][^/]*\d)?|events\.out\.[^/]*|tokenizer\.json|vocab\.\w+|merges\.txt)$"
    # Ray's own services log errors that they recover from.
    r"|/(?:dashboard[^/]*|(?:log_)?monitor|runtime_env_agent)\.(?:log|err|out)$"
)
_OF_ONE_RUN = re.compile(r".*/(?:attempt_\d+/|session_\d[^/]*/)")
_SLURM_JOB = re.compile(r"slurm[-_.](\d+)|(?!.*worker-).*[-_.](\d{5,9})\.(?:out|err)$")


def runs_in(folder: str, on_error: Callable[[OSError], None]) -> dict[str, list[str]]:
    """The files of each run, the oldest run first. Those of no particular run are under ""."""
    runs: dict[str, list[str]] = {}
    changed_at: dict[str, float] = {}
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = sorted((n for n in folders if not n.startswith(".")), key=in_natural_order)
        for path in (Path(parent, name) for name in sorted(names, key=in_natural_order)):
            if _NO_LOG.search(f"/{path.name}"):
                continue
            try:
                status = path.stat()
            except OSError as error:
                on_error(error)
                continue
            if path.is_file() and (identity := (status.st_dev, status.st_ino)) not in seen:
                seen.add(identity)
                run = _run_of(path.relative_to(folder))
                runs.setdefault(run, []).append(str(path))
                changed_at[run] = max(changed_at.get(run, 0), status.st_mtime)

    def age(run: str) -> tuple[float, str]:
        # A copy loses the times, so numbers count first where they can.
        family = re.sub(r"(attempt_|slurm|session_)\d.*", r"\1", run)
        return max(
            at for other, at in changed_at.items() if other.startswith(family)
        ), in_natural_order(run)

    return {run: runs[run] for run in sorted(runs, key=age)}


def _run_of(path: Path) -> str:
    if job := _SLURM_JOB.match(path.name):
        return f"slurm{job[1] or job[2]}"
    return found[0] if (found := _OF_ONE_RUN.match(f"/{path}")) else ""


def last_failed(common: LogErrors, runs: Sequence[tuple[str, LogErrors]]) -> LogErrors:
    """torchrun makes a folder for each node, so folders with no rank in common are one run."""
    failed = [(name, each) for name, each in runs if triage(each)]
    if not (chosen := failed[-1:] or list(runs[-1:])):
        return common
    (name, last), ranks = chosen[0], _prefixed(chosen[0][1])
    attempt = re.search(r"/attempt_\d+/$", name)
    earlier = len(failed) - 1
    for other_name, other in reversed(runs):
        if attempt and other is not last and other_name.endswith(attempt[0]):
            theirs = _prefixed(other)
            if ranks and theirs and not ranks & theirs:
                ranks |= theirs
                earlier -= any(other is each for _, each in failed)
                last.merge(other)
    last.earlier_failures += max(earlier, 0)
    last.merge(common)
    return last


def _prefixed(errors: LogErrors) -> set[int]:
    return {rank for _, rank in errors.seen_ranks.pairs}
