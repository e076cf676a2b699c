"""Starts watching this process, if a capture or an isolated test has asked for that.

It is loaded in two ways. `pytest_cudarepro.pth` imports it wherever this package is installed,
whatever the job has done to PYTHONPATH. That variable in turn reaches a Python which lacks the
package, however old that Python is.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "pytest_cudarepro"
_OLDEST_PYTHON = (3, 10)
_OUR_IMPORTS = (
    "ast copy dis enum inspect json keyword locale operator pickle select signal socket struct"
    " token tokenize types typing"
)
"""Those of the standard library with likely names. torch needs them too, so no rank is lost."""


def _load(spec: "ModuleSpec | None") -> None:
    from importlib.util import module_from_spec

    if spec and spec.loader:
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def _has_modules_named_like_pythons() -> bool:
    """Whether a file beside the script, such as `token.py`, stands for one that we would import."""
    script = sys.argv[0] if sys.argv else ""
    folder = os.path.dirname(script) or "."
    return any(os.path.exists(os.path.join(folder, name + ".py")) for name in _OUR_IMPORTS.split())


def _start_watching() -> None:
    try:
        if _has_modules_named_like_pythons():
            return
        if _PACKAGE not in sys.modules:
            from importlib.machinery import PathFinder

            _load(PathFinder.find_spec(_PACKAGE, [os.path.abspath(_FOLDER + "/../../..")]))
        from pytest_cudarepro._inprocess.start import start_if_captured

        start_if_captured()
    except Exception as error:
        sys.stderr.write("cudarepro: this process is not recorded: " + repr(error) + "\n")


def _run_the_sitecustomize_that_this_one_hides() -> None:
    from importlib.machinery import PathFinder

    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    _load(PathFinder.find_spec("sitecustomize"))


TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

if os.environ.get("CUDAREPRO_CAPTURE") and sys.version_info >= _OLDEST_PYTHON:
    _start_watching()
if __name__ == "sitecustomize":
    _run_the_sitecustomize_that_this_one_hides()
