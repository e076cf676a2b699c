"""What the plugin's own sanitizers have checked, and what they could not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pytest_cudarepro._facts.sanitizers import COUNTED, OWN_TOOLS

CAVEAT = (
    "The sanitizers see only the path that has run, and neither compiled code nor an extension's"
    " own kernels. Their silence does not show that the results are right."
)


def describe(tools: Iterable[str], counts: Mapping[str, int]) -> list[str]:
    """One line for each tool, and the caveat."""
    lines = []
    for tool in sorted({*tools} & {*OWN_TOOLS}, key=OWN_TOOLS.index):
        line = f"{tool} checked {_listed(tool, counts, was_checked=True) or 'nothing'}"
        if unchecked := _listed(tool, counts, was_checked=False):
            line += f"; it could not check {unchecked}"
        lines.append(line)
    return [*lines, CAVEAT] if lines else []


def _listed(tool: str, counts: Mapping[str, int], *, was_checked: bool) -> str:
    parts = []
    for key, counted in COUNTED.items():
        count = counts.get(key, 0)
        if count and (counted.tool, counted.was_checked) == (tool, was_checked):
            plural = "" if count == 1 else "s"
            parts.append(f"{count:,} {counted.noun}{plural} {counted.rest}".rstrip())
    if len(parts) > 1:
        return f"{', '.join(parts[:-1])} and {parts[-1]}"
    return "".join(parts)
