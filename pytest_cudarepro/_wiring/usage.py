"""Telling, cheaply, which tests use the plugin. Every run imports this."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import pytest

from pytest_cudarepro import _names, _options

if TYPE_CHECKING:
    from pytest_cudarepro._hardware.inventory import Gpu

OWN_GPUS: pytest.StashKey[tuple[Gpu, ...]] = pytest.StashKey()
"""The GPUs of the test that is running in the parent."""
TAKEN_OPTIONS: pytest.StashKey[list[str]] = pytest.StashKey()
BACKEND_PARAMETER = "cudarepro_backend"

_SPELLINGS: pytest.StashKey[tuple[int, dict[str, str]]] = pytest.StashKey()
_FIXTURES = {_names.PREFIX + name: name for name in _names.FIXTURES}


def spellings(config: pytest.Config) -> dict[str, str]:
    # A conftest that is found during collection can still register a marker.
    registered = config.getini("markers")
    if config.stash.get(_SPELLINGS, (-1,))[0] != len(registered):
        taken = _names.taken_markers(registered)
        config.stash[_SPELLINGS] = len(registered), _names.marker_spellings(taken)
    return config.stash[_SPELLINGS][1]


def taken_names(config: pytest.Config) -> list[str]:
    markers = sorted(set(_names.MARKERS).difference(spellings(config)))
    return [
        f"this project has its own {name} marker; ours is {_names.PREFIX}{name}" for name in markers
    ] + [
        f"this project has its own {option} option; ours is {_names.SHORT_OPTIONS[option]}"
        for option in config.stash.get(TAKEN_OPTIONS, [])
    ]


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


def isolates_all(config: pytest.Config) -> bool:
    return _options.flag(config, "--cuda-isolate") or bool(config.getoption("cudarepro_sanitize"))


def applies_to_all(config: pytest.Config) -> bool:
    return isolates_all(config) or _options.flag(config, "--cuda-leaks")


def will_isolate(collector: pytest.Collector) -> bool:
    """Whether to start a template now, so that it imports torch while this module does."""
    if not isinstance(collector, pytest.Module):
        return False
    if _options.flag(collector.config, "--cuda-isolate"):
        return True
    try:
        source = collector.path.read_bytes()
    except OSError:
        return False
    if b"ranks(" not in source and b"cuda_isolated" not in source:
        return False
    names = re.findall(rb"(?m)^[^#\"'\n]{0,80}\bmark\.(\w*(?:ranks|cuda_isolated))\b", source)
    return any(name.decode() in spellings(collector.config) for name in names)


def parametrize_backends(metafunc: pytest.Metafunc) -> None:
    ours = spellings(metafunc.config)
    marks = (mark for mark in metafunc.definition.iter_markers() if ours.get(mark.name) == "ranks")
    backends = next((mark.kwargs.get("backend") for mark in marks), None)
    # A wrong value is left for the plan to report, once.
    if (
        isinstance(backends, tuple | list)
        and backends
        and all(each in ("nccl", "gloo") for each in backends)
    ):
        metafunc.fixturenames.append(BACKEND_PARAMETER)
        metafunc.parametrize(BACKEND_PARAMETER, list(dict.fromkeys(backends)))
