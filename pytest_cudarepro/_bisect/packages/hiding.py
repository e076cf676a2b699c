"""An overlay's `sitecustomize`, which makes the modules in `hidden.txt` look uninstalled.

It is copied into the overlay, so that it acts in each Python process of a trial.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _hide(folder: str) -> None:
    with open(os.path.join(folder, "hidden.txt"), encoding="utf-8") as file:
        for name in file.read().split():
            # Importing it then fails, and `find_spec` gives None.
            sys.modules[name] = None  # type: ignore[assignment]


def _run_the_users_own(folder: str) -> None:
    """Run the `sitecustomize` that this one stands in front of, as Python imports only one."""
    paths = [os.path.abspath(path) for path in sys.path]
    later_paths = paths[paths.index(folder) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later_paths)
    if spec and spec.loader:
        module = module_from_spec(spec)
        sys.modules["sitecustomize"] = module
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    _hide(os.path.dirname(os.path.abspath(__file__)))
    _run_the_users_own(os.path.dirname(os.path.abspath(__file__)))
