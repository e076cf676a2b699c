"""Telling, cheaply, which tests use the plugin. Every run imports this."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro._plan import names, options

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.inventory import Gpu
    from pytest_cudarepro._jobs.job import Job

OWN_GPUS: pytest.StashKey[tuple[Gpu, ...]] = pytest.StashKey()
"""The GPUs of the test that is running in the parent."""
OWN_JOB: pytest.StashKey[Job] = pytest.StashKey()
"""On a test, the value of its `job` fixture."""
TAKEN_OPTIONS: pytest.StashKey[list[str]] = pytest.StashKey()
"""Those of our short options that the project has registered for itself."""
BACKEND_PARAMETER = "cudarepro_backend"
SIZE_PARAMETER = "cudarepro_size"
MOST_TEMPLATES = 2
"""How many templates can be started ahead."""

_SPELLINGS: pytest.StashKey[tuple[int, dict[str, str]]] = pytest.StashKey()
"""The number of registered markers, and the spellings that were worked out from them."""
_FIXTURES = {names.PREFIX + name: name for name in names.FIXTURES}
_MARKER_IN_SOURCE = rb"(?m)^[^#\"'\n]{0,80}\bmark\.(\w*(?:ranks|cuda_isolated))\b"
_SPAWN_IN_SOURCE = rb"\b(?:spawn|start_processes|_run_multi_process_test\w*)\("


def spellings(config: pytest.Config) -> dict[str, str]:
    """Our name for each spelling of a marker that the project has left to us."""
    registered = config.getini("markers")
    count, ours = config.stash.get(_SPELLINGS, (None, {}))
    # A conftest that is found during collection can still register a marker.
    if count != len(registered):
        ours = names.marker_spellings(names.taken_markers(registered))
        config.stash[_SPELLINGS] = len(registered), ours
    return ours


def taken_names(config: pytest.Config) -> list[str]:
    """A line of the header for each of our names that the project has taken."""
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
    """The tests that have one of our fixtures or markers."""
    ours = spellings(config)
    found = []
    for item in items:
        if fixtures_of(item) or any(mark.name in ours for mark in item.iter_markers()):
            found.append(item)
    return found


def closest_marks_first(item: pytest.Item) -> list[pytest.Mark]:
    """All the marks of a test, the closest first.

    `iter_markers` puts a base class's marks before its subclass's, because pytest's
    `get_unpacked_marks` reads the MRO in reverse.
    """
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
        if not isinstance(written, list):
            written = [written]
        for entry in written:
            if getattr(entry, "mark", entry) is mark:
                return depth
    return 0


def isolates_all(config: pytest.Config) -> bool:
    """Whether an option puts every test in ranks."""
    if is_relaunched(config):
        return False
    return bool(
        _isolates_by_option(config)
        or config.getoption("cudarepro_sanitize")
        or options.repeats(config)
        or ranks_for_all(config)
    )


def is_relaunched(config: pytest.Config) -> bool:
    """Whether an isolated test has started pytest's own command again, for another of its ranks.

    Lightning's launcher does. Isolating the test again would make that rank start the next.
    """
    is_the_same = os.environ.get(names.COMMAND_VARIABLE) == names.checksum_of_arguments()
    return is_the_same and not config.pluginmanager.has_plugin(names.RANK_PLUGIN)


def _isolates_by_option(config: pytest.Config) -> bool:
    return options.flag(config, "--cuda-isolate") or options.flag(config, "--cuda-isolate-reuse")


def ranks_for_all(config: pytest.Config) -> int | None:
    """The number that `--ranks` or its ini option gives."""
    return options.ranks(config, config.getoption("cudarepro_ranks"))


def applies_to_all(config: pytest.Config) -> bool:
    """Whether an option acts even on tests that do not use the plugin."""
    return (
        isolates_all(config)
        or options.flag(config, "--cuda-leaks")
        or options.flag(config, "--adopt-ranks")
    )


def templates_wanted(collector: pytest.Collector) -> int:
    """How many templates to start now, so that they import torch while this module does."""
    if not isinstance(collector, pytest.Module):
        return 0
    config = collector.config
    is_repeated = options.repeats(config) is not None
    if ranks := ranks_for_all(config):
        return min(ranks, MOST_TEMPLATES)
    if options.flag(config, "--adopt-ranks"):
        return MOST_TEMPLATES
    markers = _markers_in_source(collector)
    if "ranks" in markers:
        return MOST_TEMPLATES
    if "cuda_isolated" in markers or is_repeated or _isolates_by_option(config):
        return 1
    return 0


def may_spawn(collector: pytest.Collector) -> bool:
    """A guess at whether a module's tests start plain processes that will be adopted."""
    if not options.flag(collector.config, "--adopt-ranks"):
        return False
    return re.search(_SPAWN_IN_SOURCE, _source_of(collector)) is not None


def _source_of(module: pytest.Collector) -> bytes:
    try:
        return module.path.read_bytes()
    except OSError:
        return b""


def _markers_in_source(module: pytest.Module) -> set[str]:
    """A guess at the markers that isolate a module's tests. A wrong one costs only time."""
    source = _source_of(module)
    if b"ranks(" not in source and b"cuda_isolated" not in source:
        return set()
    ours = spellings(module.config)
    written = [name.decode() for name in re.findall(_MARKER_IN_SOURCE, source)]
    return {ours[name] for name in written if name in ours}


def parametrize_ranks(metafunc: pytest.Metafunc) -> None:
    """Make a case of the test for each size and each backend that its `ranks` marker lists."""
    ours = spellings(metafunc.config)
    for mark in closest_marks_first(metafunc.definition):
        if ours.get(mark.name) == "ranks":
            sizes = mark.args[0] if mark.args else mark.kwargs.get("n")
            _parametrize(metafunc, SIZE_PARAMETER, sizes, range(1, names.MAX_RANKS + 1))
            _parametrize(metafunc, BACKEND_PARAMETER, mark.kwargs.get("backend"), names.BACKENDS)
            return


def _parametrize(
    metafunc: pytest.Metafunc, parameter: str, values: object, valid: Container[object]
) -> None:
    if not isinstance(values, tuple | list) or not values:
        return
    # A wrong value is left for the plan to report, once.
    if all(value in valid for value in values):
        metafunc.fixturenames.append(parameter)
        metafunc.parametrize(parameter, list(dict.fromkeys(values)))
