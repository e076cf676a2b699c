"""Finding the logs in a folder, and which of them belong to one run."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from pytest_cudarepro._logs.cause import find_cause
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._util.text import in_natural_order

NO_RUN = ""
BINARY_NAME = re.compile(
    r"(?i)\.(?:pt|pth|bin|ckpt|safetensors|distcp|npy|npz|gguf|onnx|h5|arrow|parquet"
    r"|so|o|a|zip|whl|pyc|png|wandb)$"
)
_NO_LOG = re.compile(
    r"(?i)\.(?:notes|calls|ops|stopped|idx|tar|tgz|core"
    r"|py|sh|sbatch|ipynb|md|rst|html|diff|patch|c|cc|cpp|cu|cuh|h)$"
    r"|/(?:core(?:[.-][^/]*\d)?|events\.out\.[^/]*|tokenizer\.json|vocab\.\w+|merges\.txt)$"
    # Ray's own services log errors that they recover from.
    r"|/(?:dashboard[^/]*|(?:log_)?monitor|runtime_env_agent)\.(?:log|err|out)$"
    # What these say of a crash is also in the worker's own output, which has the stack too.
    r"|/python-core-(?:worker|driver)-[^/]*\.log$"
)
_OF_ONE_RUN = re.compile(r".*/(?:attempt_\d+/|session_\d[^/]*/)")
_ATTEMPT = re.compile(r"/attempt_\d+/$")
_NUMBER_OF_A_RUN = re.compile(r"(attempt_|slurm|session_)\d.*")
_SLURM_JOB = re.compile(r"slurm[-_.](\d+)|(?!.*worker-).*[-_.](\d{5,9})\.(?:out|err)$")


def runs_in(folder: str, on_error: Callable[[OSError], None]) -> dict[str, list[str]]:
    """The files of each run, the oldest run first. Those of no particular run are under NO_RUN."""
    runs: dict[str, list[str]] = {}
    changed_at: dict[str, float] = {}
    for path, status in _logs_in(folder, on_error):
        run = _run_of(path.relative_to(folder))
        runs.setdefault(run, []).append(str(path))
        changed_at[run] = max(changed_at.get(run, 0), status.st_mtime)

    def age(run: str) -> tuple[float, str]:
        # A copy loses the times, so numbers count first where they can.
        series = _NUMBER_OF_A_RUN.sub(r"\1", run)
        times = [time for other, time in changed_at.items() if other.startswith(series)]
        return max(times), in_natural_order(run)

    return {run: runs[run] for run in sorted(runs, key=age)}


def _logs_in(
    folder: str, on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, os.stat_result]]:
    """The files that may be logs, each once even if several links lead to it."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=on_error):
        visible = [name for name in folders if not name.startswith(".")]
        folders[:] = sorted(visible, key=in_natural_order)
        for name in sorted(names, key=in_natural_order):
            if BINARY_NAME.search(name) or _NO_LOG.search(f"/{name}"):
                continue
            path = Path(parent, name)
            try:
                status = path.stat()
            except OSError as error:
                on_error(error)
                continue
            identity = status.st_dev, status.st_ino
            if path.is_file() and identity not in seen:
                seen.add(identity)
                yield path, status


def _run_of(path: Path) -> str:
    job = _SLURM_JOB.match(path.name)
    if job:
        # Only one of the pattern's two groups has matched.
        return "slurm" + "".join(job.groups(""))
    folder = _OF_ONE_RUN.match(f"/{path}")
    if folder:
        return folder[0]
    return NO_RUN


def last_failed(common: LogErrors, runs: Mapping[str, LogErrors]) -> LogErrors:
    """The errors of the last run that has failed, or else of the last, with the `common` ones."""
    if not runs:
        return common
    failed = [name for name, errors in runs.items() if find_cause(errors)]
    chosen = list(runs)[-1]
    if failed:
        chosen = failed[-1]

    nodes = [chosen, *_other_nodes_of(chosen, runs)]
    errors = _merged(nodes, runs)
    earlier = [name for name in failed if name not in nodes]
    if earlier:
        errors.earlier_failures += len(earlier)
        first = _merged([earlier[0], *_other_nodes_of(earlier[0], runs)], runs)
        errors.first_failed = first.first_failed or first
    errors.merge(common)
    return errors


def _merged(names: Sequence[str], runs: Mapping[str, LogErrors]) -> LogErrors:
    errors = LogErrors(is_a_folder=True)
    for name in names:
        errors.merge(runs[name])
    return errors


def _other_nodes_of(chosen: str, runs: Mapping[str, LogErrors]) -> list[str]:
    """torchrun makes a folder for each node, so folders with no rank in common are one run."""
    attempt = _ATTEMPT.search(chosen)
    ranks = _ranks_of(runs[chosen])
    if attempt is None or not ranks:
        return []
    nodes = []
    for name in reversed(list(runs)):
        if name == chosen or not name.endswith(attempt[0]):
            continue
        their_ranks = _ranks_of(runs[name])
        if their_ranks and ranks.isdisjoint(their_ranks):
            ranks |= their_ranks
            nodes.append(name)
    return nodes


def _ranks_of(errors: LogErrors) -> set[int]:
    return {rank for _, rank in errors.seen_ranks.pairs}
