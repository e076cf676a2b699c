"""Acting on a module once the job has imported it, so that we need not import it ourselves."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

__tracebackhide__ = True

Action = Callable[[Any], object]


class _Finder:
    """A finder that lets the others find a module, and acts when that module has run.

    An action is kept until then, because a mere `find_spec` asks this finder too.
    """

    def __init__(self) -> None:
        self.actions: dict[str, list[Action]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.origin and hasattr(spec.loader, "__dict__"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            # One loader may serve many modules.
            for action in self.actions.pop(module.__name__, ()):
                action(module)

        loader.exec_module = execute_and_act


_finder = _Finder()


def after_import(name: str, action: Action) -> None:
    """Call `action` with the module: now if it has been imported, and otherwise once it is."""
    module = sys.modules.get(name)
    if module is not None:
        action(module)
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.actions.setdefault(name, []).append(action)
