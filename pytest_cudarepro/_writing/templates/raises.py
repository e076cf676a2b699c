"""A small `pytest.raises`, for an exported script whose test uses nothing else of pytest.

All that follows the imports is copied into the script.
"""
# mypy: allow-untyped-defs, allow-untyped-calls

import re
from types import SimpleNamespace


class pytest:  # as much of it as the test needs
    class raises(SimpleNamespace):
        def __init__(self, expected, *, match=""):
            self.expected, self.pattern = expected, match or ""

        def __enter__(self):
            return self

        def __exit__(self, kind, error, _):
            assert kind, f"did not raise {self.expected}"
            self.type, self.typename, self.value = kind, kind.__name__, error
            return issubclass(kind, self.expected) and self.match(self.pattern)

        def match(self, pattern):
            text = "\n".join([str(self.value), *getattr(self.value, "__notes__", [])])
            assert re.search(pattern, text), f"{pattern!r} is not in {text!r}"
            return True
