"""Calling one function in a fresh interpreter."""

from __future__ import annotations

import importlib.util
import io
import pickle
import sys
from pathlib import Path


def main(call: str, module_name: str, file: str) -> None:
    """Call the function that is pickled in the file `call`, and wait for its kernels.

    `module_name` and `file` are those of the test's module, which the pickle may refer to.
    """
    pickled = Path(call).read_bytes()
    function = _Unpickler(pickled, module_name, file).load()
    function()
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


class _Unpickler(pickle.Unpickler):
    """An unpickler that can load the test's module from its file.

    Under `--import-mode=importlib`, a test module cannot be imported by its name.
    """

    def __init__(self, pickled: bytes, module_name: str, file: str) -> None:
        super().__init__(io.BytesIO(pickled))
        self._module_name = module_name
        self._file = file

    def find_class(self, module: str, name: str) -> object:
        try:
            return super().find_class(module, name)
        except ImportError:
            spec = importlib.util.spec_from_file_location(module, self._file)
            if module != self._module_name or spec is None or spec.loader is None:
                raise
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
            return getattr(sys.modules[module], name)
