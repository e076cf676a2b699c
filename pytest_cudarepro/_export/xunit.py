"""The `setup_function` and its kind that pytest and unittest call around a test."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass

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
    if pair == "setup_function" and item.cls:
        return Hooks()  # pytest does not call these for a method
    holder = _holder_of(pair, item)
    set_up_names, tear_down_names = _NAMES[pair]
    clean_up: tuple[str, ...] = ()
    if pair == "setUpClass":
        clean_up = (f"{holder.prefix}doClassCleanups",)
    return Hooks(
        set_up=_call_of(set_up_names, holder, item),
        tear_down=_call_of(tear_down_names, holder, item),
        clean_up=clean_up,
    )


@dataclass(frozen=True, kw_only=True)
class _Holder:
    """The module, class or instance that has a pair of hooks."""

    value: object
    prefix: str
    """The code that stands before a hook's name in the script."""
    argument: str
    """The code of what pytest passes to a hook that takes an argument."""


def _holder_of(pair: str, item: pytest.Function) -> _Holder:
    if pair == "setup_module":
        return _Holder(value=item.module, prefix="", argument="sys.modules[__name__]")
    if pair == "setup_function":
        return _Holder(value=item.module, prefix="", argument=item.originalname)
    if pair == "setup_method":
        method = f"instance.{item.originalname}"
        return _Holder(value=item.instance, prefix="instance.", argument=method)
    assert item.cls is not None
    class_name = item.cls.__qualname__
    return _Holder(value=item.cls, prefix=f"{class_name}.", argument=class_name)


def _call_of(spellings: Sequence[str], holder: _Holder, item: pytest.Function) -> tuple[str, ...]:
    """The code of the hook and of its argument, or nothing if the holder has no such hook."""
    for name in spellings:
        hook = getattr(holder.value, name, None)
        if hook is None or name in item.fixturenames:  # a fixture may have such a name
            continue
        if _takes_an_argument(hook):
            return (holder.prefix + name, holder.argument)
        return (holder.prefix + name,)
    return ()


def _takes_an_argument(hook: object) -> bool:
    """Whether it does as pytest counts: without `*args`, and without looking through decorators."""
    code = getattr(hook, "__code__", None)
    if code is None:
        return False
    count: int = code.co_argcount
    if inspect.ismethod(hook):
        count -= 1
    return count > 0
