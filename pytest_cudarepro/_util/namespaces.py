"""Looking into the modules that have been imported, without making any of them import more."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pytest_cudarepro._util import places


def namespace_of(module: object) -> dict[str, Any]:
    """Without the imports that a look at a lazy module's attributes would start."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def namespaces_of_the_project() -> list[dict[str, Any]]:
    """Those of the modules that are neither installed nor Python's own. Each has a `__file__`."""
    return [
        namespace
        for namespace in map(namespace_of, list(sys.modules.values()))
        if isinstance(file := namespace.get("__file__"), str)
        and places.distance_from_user(file) == places.PROJECT
    ]
