"""The catalogue as one page: bugs down the side, and the machines on record across."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_cudarepro._catalogue.entries import CatalogueEntry
from pytest_cudarepro._catalogue.page import WHAT_IS_REBUILT, totals
from pytest_cudarepro._util.pages import render_page
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import in_natural_order

_Filters = dict[str, dict[str, str]]
"""For the name of each filter, its choices and the id that each has in the page."""


@dataclass(frozen=True, kw_only=True)
class _Row:
    entry: CatalogueEntry
    title: str
    link: str | None
    filter_ids: list[str]
    """The choices under which the row stays visible."""


def as_html(entries: Sequence[CatalogueEntry]) -> str:
    machines: set[str] = set()
    for entry in entries:
        machines.update(run.machine for run in entry.runs)
    filters = _filters(entries)
    return render_page(
        "pytest_cudarepro._catalogue",
        "matrix.html",
        totals=totals(entries),
        what_is_rebuilt=WHAT_IS_REBUILT,
        filters=filters,
        machines=sorted(machines, key=in_natural_order),
        rows=[_row(entry, filters) for entry in entries],
    )


def _filters(entries: Sequence[CatalogueEntry]) -> _Filters:
    choices: dict[str, set[str]] = {"project": set(), "kind": set(), "test": set()}
    for entry in entries:
        choices["project"].add(entry.project)
        choices["kind"].update(entry.kinds)
        choices["test"].add(entry.sort)
    filters = {}
    for name, values in choices.items():
        filters[name] = {value: f"{name}{number}" for number, value in enumerate(sorted(values))}
    return filters


def _row(entry: CatalogueEntry, filters: _Filters) -> _Row:
    link = None
    url = without_credentials(entry.url)
    if url.startswith(("https://", "http://")):
        link = url
    filter_ids = [filters["project"][entry.project], filters["test"][entry.sort]]
    filter_ids += [filters["kind"][kind] for kind in entry.kinds]
    title = without_credentials(entry.name)
    return _Row(entry=entry, title=title, link=link, filter_ids=filter_ids)
