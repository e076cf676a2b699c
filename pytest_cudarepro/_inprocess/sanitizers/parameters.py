"""The names of the job's parameters. Finding them takes a search of all objects."""

from __future__ import annotations

from typing import Any

from pytest_cudarepro._compat import training_api


def parameters_with_names() -> list[tuple[str, Any]]:
    """Each comes once, with its name in the outermost module that has it."""
    found: dict[int, tuple[str, Any]] = {}
    for name, parameter in training_api.named_parameters():
        known, _ = found.get(id(parameter), ("", None))
        if (len(name), name) > (len(known), known):
            found[id(parameter)] = name, parameter
    # DDP's wrapper is no part of the model.
    return [(name.removeprefix("module."), parameter) for name, parameter in found.values()]


def names_of_parameters() -> dict[int, str]:
    """By their ids."""
    return {id(parameter): name for name, parameter in parameters_with_names()}
