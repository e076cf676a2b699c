"""Telling, cheaply, which tests use the plugin. Every run imports this."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._plan import names, options

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.inventory import Gpu

OWN_GPUS: pytest.StashKey[tuple[Gpu, ...]] = pytest.StashKey()
"""The GPUs of the test that is running in the parent."""
TAKEN_OPTIONS: pytest.StashKey[list[str]] = pytest.StashKey()
BACKEND_PARAMETER, SIZE_PARAMETER = "cudarepro_backend", "cudarepro_size"

_SPELLINGS: pytest.StashKey[tuple[int, dict[str, str]]] = pytest.StashKey()
_FIXTURES = {names.PREFIX + name: name for name in names.FIXTURES}


def spellings(config: pytest.Config) -> dict[str, str]:
    # A conftest that is found during collection can still register a marker.
    registered = config.getini("markers")
    if config.stash.get(_SPELLINGS, (-1,))[0] != len(registered):
        taken = names.taken_markers(registered)
        config.stash[_SPELLINGS] = len(registered), names.marker_spellings(taken)
    return config.stash[_SPELLINGS][1]


def taken_names(config: pytest.Config) -> list[str]:
    taken = []
    for name in sorted(set(names.MARKERS).difference(spellings(config))):
        taken.append((f"{name} marker", names.PREFIX + name))
    for short in config.stash.get(TAKEN_OPTIONS, []):
        taken.append((f"{short} option", names.long_option(short)))
    for name in config.stash.get(options.TAKEN_INI, []):
        taken.append((f"{name} ini option", options.option_for_ini(name)))
    return [f"this project has its own {theirs}; ours is {ours}" for theirs, ours in taken]


def fixtures_of(item: pytest.Item) -> set[str]:
    """Our fixtures that a test uses. A project's own never leads to `cudarepro_<name>`."""
    return {_FIXTURES[name] for name in getattr(item, "fixturenames", ()) if name in _FIXTURES}


def users(config: pytest.Config, items: Iterable[pytest.Item]) -> list[pytest.Item]:
    ours = spellings(config)
    return [
        item
        for item in items
        if fixtures_of(item) or any(mark.name in ours for mark in item.iter_markers())
    ]


def closest_marks_first(item: pytest.Item) -> list[pytest.Mark]:
    """Like `iter_markers`, which however puts a base class's marks before its subclass's."""
    marks: list[pytest.Mark] = []
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.Class):
            marks += sorted(node.own_markers, key=partial(_depth_of_owner, node.obj))
        else:
            marks += node.own_markers
    return marks


def _depth_of_owner(test_class: type, mark: pytest.Mark) -> int:
    """How many classes up the mark was written. One that a hook has added is the class's own."""
    for depth, owner in enumerate(test_class.__mro__):
        written = vars(owner).get("pytestmark", [])
        for entry in written if isinstance(written, list) else [written]:
            if getattr(entry, "mark", entry) is mark:
                return depth
    return 0


def isolates_all(config: pytest.Config) -> bool:
    return bool(
        options.flag(config, "--cuda-isolate")
        or config.getoption("cudarepro_sanitize")
        or options.repeats(config)
        or ranks_for_all(config)
    )


def ranks_for_all(config: pytest.Config) -> int | None:
    return options.ranks(config, config.getoption("cudarepro_ranks"))


def applies_to_all(config: pytest.Config) -> bool:
    return isolates_all(config) or any(
        options.flag(config, name) for name in ("--cuda-leaks", "--adopt-ranks")
    )


def templates_wanted(collector: pytest.Collector) -> int:
    """How many templates to start now, so that they import torch while this module does."""
    if not isinstance(collector, pytest.Module):
        return 0
    is_repeated = options.repeats(collector.config) is not None
    least = int(is_repeated or options.flag(collector.config, "--cuda-isolate"))
    if ranks := ranks_for_all(collector.config):
        return min(ranks, 2)
    if options.flag(collector.config, "--adopt-ranks"):
        return 2
    try:
        source = collector.path.read_bytes()
    except OSError:
        return least
    if b"ranks(" not in source and b"cuda_isolated" not in source:
        return least
    names = re.findall(rb"(?m)^[^#\"'\n]{0,80}\bmark\.(\w*(?:ranks|cuda_isolated))\b", source)
    ours = {spellings(collector.config).get(name.decode()) for name in names}
    return 2 if "ranks" in ours else int(least or "cuda_isolated" in ours)


def parametrize_ranks(metafunc: pytest.Metafunc) -> None:
    """Over the sizes and the backends. A wrong value is left for the plan to report, once."""
    ours = spellings(metafunc.config)
    marks = closest_marks_first(metafunc.definition)
    mark = next((mark for mark in marks if ours.get(mark.name) == "ranks"), None)
    if mark is None:
        return
    sizes = mark.args[0] if mark.args else mark.kwargs.get("n")
    for parameter, values, valid in (
        (SIZE_PARAMETER, sizes, range(1, names.MAX_RANKS + 1)),
        (BACKEND_PARAMETER, mark.kwargs.get("backend"), names.BACKENDS),
    ):
        if isinstance(values, tuple | list) and values and all(each in valid for each in values):
            metafunc.fixturenames.append(parameter)
            metafunc.parametrize(parameter, list(dict.fromkeys(values)))
