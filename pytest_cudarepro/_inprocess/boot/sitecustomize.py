"""Starts the watcher once the job has imported torch.

`cudarepro capture` puts this folder first on PYTHONPATH. Any Python of the job may load it, however
old, and whether or not it has this package installed.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "pytest_cudarepro"


def _load(spec: "ModuleSpec | None") -> None:
    from importlib.util import module_from_spec

    if spec and spec.loader:
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _start_watcher() -> None:
    try:
        if _PACKAGE not in sys.modules:
            from importlib.machinery import PathFinder

            _load(PathFinder.find_spec(_PACKAGE, [os.path.abspath(_FOLDER + "/../../..")]))
        from pytest_cudarepro._inprocess.start import start_if_captured

        start_if_captured()
    except Exception as error:
        sys.stderr.write("cudarepro: this process is not recorded: " + repr(error) + "\n")


class _AfterTorch:
    """A finder that lets the others find torch, and starts the watcher when torch has run.

    It stays on `sys.meta_path` until then, because a mere `find_spec("torch")` asks it too.
    """

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch":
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

    def _follow(self, loader: "Any") -> None:
        execute = loader.exec_module

        def execute_and_watch(module: "Any") -> None:
            execute(module)
            # One loader may serve many modules.
            if module.__name__ == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)
                _start_watcher()

        loader.exec_module = execute_and_watch


def _run_the_sitecustomize_that_this_one_hides() -> None:
    from importlib.machinery import PathFinder

    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    _load(PathFinder.find_spec("sitecustomize"))


TYPE_CHECKING = False  # importing typing would slow every process of the job
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_sitecustomize_that_this_one_hides()
