"""The code that sets up a test's module, its class and its own fixtures, and then calls it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

RAISES = """\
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
            text = "\\n".join([str(self.value), *getattr(self.value, "__notes__", [])])
            assert re.search(pattern, text), f"{pattern!r} is not in {text!r}"
            return True"""


@dataclass(frozen=True)
class OwnFixture:
    name: str
    function: str
    """As its file defines it, such as `mesh` or `TestModel.mesh`."""
    file: Path
    arguments: tuple[str, ...]
    is_a_generator: bool


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """A `setup_method` or one of its kind, and what undoes it.

    Each is the code of a function and then of its arguments, or is empty.
    """

    set_up: tuple[str, ...] = ()
    tear_down: tuple[str, ...] = ()
    clean_up: tuple[str, ...] = ()
    """It is called last, even if the set-up has failed."""

    @property
    def functions(self) -> list[str]:
        return [*self.set_up[:1], *self.tear_down[:1]]


@dataclass(frozen=True)
class Owner:
    """The class of a test that is a method."""

    name: str
    is_of_unittest: bool


def function(
    test: str, arguments: Sequence[str], owner: Owner | None, steps: Sequence[OwnFixture | Hooks]
) -> str:
    """`run_test`, which gets the plugin's fixtures and the test's parameters as `given`."""
    lines = []
    if owner:
        lines.append(f"instance = {owner.name}({repr(test) if owner.is_of_unittest else ''})")
    for step in steps:
        lines += _of_hooks(step) if isinstance(step, Hooks) else [_of_fixture(step)]
    if owner and owner.is_of_unittest:
        lines.append("instance.debug()")
    else:
        lines.append(_call(f"instance.{test}" if owner else test, arguments))
    body = indent("\n".join(lines), " " * 8)
    return f"def run_test(**given):\n    with ExitStack() as stack:\n{body}"


def _call(callee: str, names: Sequence[str]) -> str:
    return f"{callee}({', '.join(f'{name}=given[{name!r}]' for name in names)})"


def _of_fixture(fixture: OwnFixture) -> str:
    _, is_a_method, name = fixture.function.rpartition(".")
    callee = f"instance.{name}" if is_a_method else name
    if fixture.is_a_generator:
        made = f"stack.enter_context({_call(f'contextmanager({callee})', fixture.arguments)})"
    else:
        made = _call(callee, fixture.arguments)
    made = made.replace("given['request']", f"SimpleNamespace(param=given.get({fixture.name!r}))")
    return f"given[{fixture.name!r}] = {made}"


def _of_hooks(hooks: Hooks) -> list[str]:
    lines = []
    if hooks.clean_up:
        lines.append(f"stack.callback({', '.join(hooks.clean_up)})")
    if hooks.set_up:
        callee, *arguments = hooks.set_up
        lines.append(f"{callee}({', '.join(arguments)})")
    if hooks.tear_down:
        lines.append(f"stack.callback({', '.join(hooks.tear_down)})")
    return lines
