"""The catalogue as one page: bugs down the side, and the machines on record across."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytest_cudarepro._catalogue.listing import Entry, Run
from pytest_cudarepro._catalogue.page import WHAT_IS_REBUILT, totals
from pytest_cudarepro._util.html import Markup, document, element
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.text import in_natural_order

_STYLE = """
thead th { position: sticky; top: 0; background: Canvas; }
tbody th { font-weight: normal; max-width: 38rem; overflow-wrap: anywhere; }
label { margin-right: 1.5rem; }
td div { padding: 0 .3rem; margin-bottom: 2px; border-radius: 3px; }
td:first-of-type { width: 10rem; }
td small { white-space: nowrap; }
.reproduced { background: #e8a00050; }
.demonstrated { background: #9060d040; }
.fixed { background: #20a04050; }
.regressed, .different-failure { background: #e0303050; }
.not-reproduced { background: #4080e040; }
"""


def as_html(entries: Sequence[Entry]) -> str:
    """The filters need no script: each choice hides the rows that lack its class."""
    machines = sorted(
        {run.machine for entry in entries for run in entry.runs}, key=in_natural_order
    )
    choices = {
        "project": sorted({entry.project for entry in entries}),
        "kind": sorted({kind for entry in entries for kind in entry.kinds}),
        "test": sorted({entry.sort for entry in entries}),
    }
    ids = {(by, each): f"{by}{n}" for by in choices for n, each in enumerate(choices[by])}
    hiding = "".join(
        f"body:has(#{each}:checked) tbody tr:not(.{each}) {{ display: none; }}\n"
        for each in ids.values()
    )
    filters = (
        element(
            "label",
            f"{by.capitalize()} ",
            element(
                "select",
                element("option", "all"),
                *(element("option", each, id=ids[by, each]) for each in values),
                name=by,
            ),
        )
        for by, values in choices.items()
    )
    rows = (
        element(
            "tr",
            *_cells(entry, machines),
            class_=" ".join(
                [
                    ids["project", entry.project],
                    ids["test", entry.sort],
                    *(ids["kind", k] for k in entry.kinds),
                ]
            ),
        )
        for entry in entries
    )
    head = element("tr", *(element("th", each) for each in ("Bug", "Kind", *machines)))
    return document(
        "The catalogue",
        _STYLE + hiding,
        element("h1", "The catalogue"),
        element("p", f"{totals(entries)}. {WHAT_IS_REBUILT}"),
        element("p", *filters),
        element("table", element("thead", head), element("tbody", *rows)),
    )


def _cells(entry: Entry, machines: Sequence[str]) -> Iterator[Markup]:
    url, title = without_credentials(entry.url), without_credentials(entry.name)
    is_a_link = url.startswith(("https://", "http://"))
    name = element("a", title, href=url) if is_a_link else element("b", title)
    yield element("th", name, element("small", entry.symptom), scope="row")
    yield element("td", " or ".join(entry.kinds), element("small", entry.sort))
    if not entry.runs:
        needs = element("small", f"needs {entry.needs}", style="white-space: normal")
        yield element("td", "never run", needs, colspan=str(max(len(machines), 1)))
        return
    for machine in machines:
        yield element(
            "td", *(box for run in entry.runs if run.machine == machine for box in _verdicts(run))
        )


def _verdicts(run: Run) -> Iterator[Markup]:
    for verdict in dict.fromkeys(run.verdicts.values()):
        versions = (element("small", f"{name} {version}") for name, version in run.versions.items())
        yield element("div", verdict, *versions, class_=verdict, title=run.date)
