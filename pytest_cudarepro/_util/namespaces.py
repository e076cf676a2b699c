"""Looking into the modules that have been imported, without making any of them import more."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from pytest_cudarepro._util import places


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals, without the imports that a look at a lazy module would start."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return namespace


def namespaces_of_the_project() -> list[dict[str, Any]]:
    """The globals of each module that is neither installed nor Python's own.

    Each has a `__file__`.
    """
    namespaces = []
    for module in list(sys.modules.values()):
        namespace = namespace_of(module)
        file = namespace.get("__file__")
        if isinstance(file, str) and places.distance_from_user(file) == places.PROJECT:
            namespaces.append(namespace)
    return namespaces
