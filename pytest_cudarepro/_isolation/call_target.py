"""Calling one function in a fresh interpreter."""

from __future__ import annotations

import functools
import importlib.util
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path

from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._isolation.guarded import python_command


def command_for(target: Callable[[], object], folder: Path) -> list[str]:
    """`folder` must be private, as the call is passed in a pickle there."""
    try:
        pickled = pickle.dumps(target)
    except Exception as error:
        raise BadInput(
            f"cannot pass {target!r} to a fresh interpreter ({error}); use a function at the top"
            " of a module, or a functools.partial of one, or mark the test with sanitize"
        ) from None
    (folder / "call.pickle").write_bytes(pickled)
    function = target.func if isinstance(target, functools.partial) else target
    module = getattr(function, "__module__", None) or ""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return [*python_command(__name__, "main", sys.path), str(folder / "call.pickle"), module, file]


def main(call: str, module_name: str, file: str) -> None:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            try:
                return super().find_class(module, name)
            except ImportError:
                # Under --import-mode=importlib, a test module cannot be imported by name.
                spec = importlib.util.spec_from_file_location(module, file)
                if module != module_name or spec is None or spec.loader is None:
                    raise
                sys.modules[module] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[module])
                return getattr(sys.modules[module], name)

    Unpickler(io.BytesIO(Path(call).read_bytes())).load()()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
