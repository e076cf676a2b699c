"""The bugs of the catalogue that look like the cause in a log."""

from __future__ import annotations

from itertools import islice
from pathlib import Path

from pytest_cudarepro._logs.cause import Triage
from pytest_cudarepro._logs.errors import LogErrors


def look_alikes_of(
    catalogue: Path | None, found: Triage, errors: LogErrors
) -> list[dict[str, str]]:
    from pytest_cudarepro._catalogue import loading
    from pytest_cudarepro._catalogue.look_alikes import look_alikes

    lines = dict.fromkeys(f"{event.signal} {event.text}" for event in [found.cause, *found.echoes])
    text = "\n".join(islice(lines, 200))
    clues = " ".join([found.cause.context, *errors.facts.variables.values()])
    catalogues = map(loading.read_catalogue, reversed(loading.folders(catalogue)))
    known = {entry.url: entry for catalogue in catalogues for entry in catalogue}
    return [
        {"name": each.name, "url": each.url, "file": each.file, "symptom": each.symptom}
        for each in look_alikes(list(known.values()), found.kind, text, clues)
    ]
