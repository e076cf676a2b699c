"""The `setup_function` and its kind that pytest and unittest call around a test."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence

import pytest

from pytest_cudarepro._export.calling import Hooks

# pytest calls each pair through a fixture of its own, whose name says which pair it is.
_FIXTURE = re.compile(
    r"_(?:xunit|unittest)_(setup_(?:module|function|class|method)|setUpClass)_fixture"
)
_NAMES = {
    "setup_module": (["setUpModule", "setup_module"], ["tearDownModule", "teardown_module"]),
    "setup_function": (["setup_function"], ["teardown_function"]),
    "setup_class": (["setup_class"], ["teardown_class"]),
    "setUpClass": (["setUpClass"], ["tearDownClass"]),
    "setup_method": (["setup_method"], ["teardown_method"]),
}
"""What sets up and what tears down. Of several spellings, pytest takes the first that it finds."""


def hooks_behind(fixture: str, item: pytest.Function) -> Hooks | None:
    """What this fixture calls for the test, if it is one of those that pytest makes."""
    found = _FIXTURE.match(fixture)
    if found is None:
        return None
    pair = found[1]
    holder: object
    if pair == "setup_module":
        holder, prefix, argument = item.module, "", "sys.modules[__name__]"
    elif pair == "setup_function":
        if item.cls:
            return Hooks()
        holder, prefix, argument = item.module, "", item.originalname
    elif pair == "setup_method":
        holder, prefix, argument = item.instance, "instance.", f"instance.{item.originalname}"
    else:
        assert item.cls is not None
        holder, prefix, argument = item.cls, f"{item.cls.__qualname__}.", item.cls.__qualname__

    def call_of(spellings: Sequence[str]) -> tuple[str, ...]:
        for name in spellings:
            hook = getattr(holder, name, None)
            if hook is None or name in item.fixturenames:  # a fixture may have such a name
                continue
            if _takes_an_argument(hook):
                return (prefix + name, argument)
            return (prefix + name,)
        return ()

    set_up, tear_down = map(call_of, _NAMES[pair])
    clean_up = (f"{prefix}doClassCleanups",) if pair == "setUpClass" else ()
    return Hooks(set_up=set_up, tear_down=tear_down, clean_up=clean_up)


def _takes_an_argument(hook: object) -> bool:
    """As pytest counts them, which is without `*args` and without looking through a decorator."""
    code = getattr(hook, "__code__", None)
    return code is not None and code.co_argcount > int(inspect.ismethod(hook))
