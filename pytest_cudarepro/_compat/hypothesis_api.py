"""All use of Hypothesis beyond its documented API.

The attributes whose names begin with `_hypothesis_internal_` are those by which Hypothesis's
decorators talk to `hypothesis.core`. Where no version is named, both 6.135 and 6.179 serve.
"""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase, Verbosity, core, statistics
from hypothesis import strategies as st
from hypothesis._settings import local_settings
from hypothesis.control import BuildContext, current_build_context
from hypothesis.database import ExampleDatabase, InMemoryExampleDatabase, choices_to_bytes
from hypothesis.errors import HypothesisException
from hypothesis.internal.conjecture.data import ConjectureData
from hypothesis.internal.entropy import deterministic_PRNG
from hypothesis.reporting import with_reporter

Example = dict[str, Any]
Choices = tuple[Any, ...]
"""The primitive values from which Hypothesis built an example."""

LIVE_OBJECTS = (ConjectureData, BuildContext, st.DataObject)
"""What an example holds if it draws while the test runs."""
STATISTICS_ATTRIBUTE = "_hypothesis_stats"
"""Where a report has its statistics: the `STATS_KEY` of `_hypothesis_pytestplugin`."""
_BUILT_IN_DEADLINE = timedelta(milliseconds=200)


class Given:
    """A function under `@given`, and under any decorators outside that.

    In the parent, `drive` runs Hypothesis's engine with another body, which sends each example to
    the ranks. In a rank, `called_once` and `body_replaced` make the same function serve those
    examples. Each of them patches the function only for as long as it runs.
    """

    def __init__(self, function: Any) -> None:
        # A decorator that uses `functools.wraps` has its own copy of Hypothesis's attributes.
        layer = getattr(function, "__func__", function)
        self._layers = [layer]
        while hasattr(getattr(layer, "__wrapped__", None), "hypothesis"):
            layer = layer.__wrapped__
            self._layers.append(layer)
        self._test = layer
        self.settings: Any = getattr(self._test, "_hypothesis_internal_use_settings", None)
        if self.settings is None:
            self.settings = hypothesis.settings()
        self.inner = self._test.hypothesis.inner_test
        self.names = list(self._test.hypothesis._given_kwargs)
        self.replays = bool(getattr(self._test, "_hypothesis_internal_use_reproduce_failure", None))
        self.statistics: dict[str, Any] = {}

    @property
    def pinned(self) -> list[Example]:
        """The values of each `@example` that is meant to pass."""
        return [example for example, raises in self._explicit() if not raises]

    @property
    def has_examples(self) -> bool:
        return bool(self._explicit())

    @property
    def chosen_deadline(self) -> timedelta | None:
        """The deadline, if the test's settings or the user's profile have set one."""
        deadline: timedelta | None = self.settings.deadline
        # Settings that inherit the built-in deadline share its object, which tells it from a 200.
        built_in = hypothesis.settings.get_profile("default").deadline
        if deadline is built_in and deadline == _BUILT_IN_DEADLINE:
            return None
        return deadline

    def expected_error(self, example: Example, name: str | None) -> BaseException | None:
        """A stand-in for a rank's exception of this name, if `example(...).xfail()` expects it."""
        for values, raises in self._explicit():
            # Tensors cannot be compared with `==`.
            if raises and repr(sorted(values.items())) == repr(sorted(example.items())):
                stand_in = _instance_named(name, raises)
                if stand_in is not None:
                    return stand_in
        return None

    def _explicit(self) -> list[tuple[Example, Any]]:
        """The values of each `@example`, from the top down, with what it is expected to raise."""
        explicit = []
        for example in reversed(getattr(self._test, "hypothesis_explicit_examples", [])):
            positional = dict(zip(self.names, example.args, strict=False))
            explicit.append((positional | example.kwargs, getattr(example, "raises", None)))
        return explicit

    def drive(
        self,
        handle: Callable[[Example], None],
        key: str,
        report: Callable[[Any], None],
        start: Choices | None = None,
        **changes: Any,
    ) -> None:
        """Run Hypothesis's engine with `handle` in place of the test's body.

        With `start`, that example is the only one that the phase `reuse` finds.
        """
        database = None
        if self._database is not None or start is not None:
            database = _ShrinkAgain(self._database or InMemoryExampleDatabase(), start)
        attributes: dict[str, object] = {"_hypothesis_internal_database_key": key.encode()}
        if start is not None and self.settings.derandomize:  # which allows no database
            changes["derandomize"] = False
            attributes["_hypothesis_internal_use_seed"] = 0
        attributes["_hypothesis_internal_use_settings"] = hypothesis.settings(
            self.settings,
            deadline=None,
            report_multiple_bugs=False,
            database=database,
            suppress_health_check={*self.settings.suppress_health_check, HealthCheck.too_slow},
            **changes,
        )
        with statistics.collector.with_value(self.statistics.update), with_reporter(report):  # type: ignore[arg-type]
            self._call(handle, attributes)

    def store(self, key: str, choices: Choices) -> None:
        """Keep a failing example for the next run, as Hypothesis does with those that it sees."""
        if self._database is not None:
            self._database.save(key.encode(), choices_to_bytes(choices))

    @property
    def _database(self) -> ExampleDatabase | None:
        if core.global_force_seed is not None:  # Hypothesis then does without it too
            return None
        database: ExampleDatabase | None = self.settings.database
        return database

    @property
    def reports_each_example(self) -> bool:
        return self.settings.verbosity in (Verbosity.verbose, Verbosity.debug)

    def build(self, choices: Choices) -> Example | None:
        """The example that the strategies make of these choices, if they make one."""
        built: list[Example] = []
        replay = (hypothesis.__version__, core.encode_failure(choices))
        with suppress(HypothesisException), with_reporter(lambda _: None):
            self._call(built.append, {"_hypothesis_internal_use_reproduce_failure": replay})
        if not built:
            return None
        return built[0]

    def simplest(self) -> Example:
        """The example towards which the strategies shrink."""
        strategies = st.fixed_dictionaries(self._test.hypothesis._given_kwargs)
        return hypothesis.find(
            strategies, lambda _: True, settings=hypothesis.settings(database=None)
        )

    def describe_statistics(self, nodeid: str) -> str | None:
        if not self.statistics:
            return None
        described: Any = {**self.statistics, "nodeid": nodeid}
        return statistics.describe_statistics(described)

    @property
    def gave_up_shrinking(self) -> bool:
        # The words are those of `ExitReason`, in `hypothesis.internal.conjecture.engine`.
        reason: str = self.statistics.get("stopped-because", "")
        return reason == "shrinking was very slow" or reason.startswith("shrunk ")

    @contextmanager
    def called_once(self) -> Iterator[None]:
        """Make Hypothesis call the body just once, with `None` for each of its arguments."""
        settings = hypothesis.settings(
            self.settings,
            phases=[Phase.explicit],
            verbosity=Verbosity.quiet,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        _provide_its_own_generator()
        once = hypothesis.example(**dict.fromkeys(self.names))(lambda: None)
        with self._patched(
            {
                "_hypothesis_internal_use_settings": settings,
                "_hypothesis_internal_unwrapped_settings": settings,
                "_hypothesis_internal_use_reproduce_failure": None,
                "hypothesis_explicit_examples": vars(once)["hypothesis_explicit_examples"],
            }
        ):
            yield

    @contextmanager
    def body_replaced(self, body: Callable[[inspect.BoundArguments], None]) -> Iterator[None]:
        """Make Hypothesis call `body` with the arguments that it would give the test's body."""
        signature = inspect.signature(self.inner)

        @functools.wraps(self.inner)
        def replacement(*args: object, **kwargs: object) -> None:
            __tracebackhide__ = True
            body(signature.bind_partial(*args, **kwargs))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._test.hypothesis, "inner_test", replacement)
            yield

    def _call(self, handle: Callable[[Example], None], attributes: Mapping[str, object]) -> None:
        def body(arguments: inspect.BoundArguments) -> None:
            given = {**arguments.arguments, **arguments.kwargs}
            handle({name: given[name] for name in self.names})

        # Fixtures and `self` exist only in the ranks.
        absent: dict[str, None] = {}
        for parameter in inspect.signature(self._test).parameters.values():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                absent[parameter.name] = None
        with self._patched(attributes), self.body_replaced(body):
            self._test(**absent)

    @contextmanager
    def _patched(self, attributes: Mapping[str, object]) -> Iterator[None]:
        with pytest.MonkeyPatch.context() as patch:
            for layer in self._layers:
                for name, value in attributes.items():
                    patch.setattr(layer, name, value, raising=False)
            yield


def _instance_named(name: str | None, raises: Any) -> BaseException | None:
    """An empty exception of the class with this name, if that is in `raises` or derives from it."""
    classes = [raises]
    if isinstance(raises, tuple):
        classes = list(raises)
    while classes:
        cls = classes.pop(0)
        if cls in (BaseException, Exception):
            return Exception()
        if cls.__name__ == name:
            instance: BaseException = cls.__new__(cls)
            return instance
        classes += cls.__subclasses__()
    return None


def _provide_its_own_generator() -> None:
    """Make Hypothesis's global generator, as `hypothesis.core` does for a test with no seed.

    For one with a seed, it would register that generator with a full garbage collection, which
    costs each fresh rank about a second.
    """
    # In 6.135 the generator is a global of that module, and in 6.179 each thread has its own.
    holder: Any = getattr(core, "threadlocal", core)
    if getattr(holder, "_hypothesis_global_random", None) is None:
        holder._hypothesis_global_random = random.Random()


class _ShrinkAgain(ExampleDatabase):
    """A view of a database of examples, from which each stored failure is shrunk anew.

    Hypothesis does not shrink a stored failure that replays exactly, though the bug's boundary may
    have moved since (see `hypothesis.internal.conjecture.engine`). One more choice at the end,
    which no strategy reads, makes it do so.
    """

    _UNREAD = b"\x00"

    def __init__(self, database: ExampleDatabase, only: Choices | None) -> None:
        super().__init__()
        self._database = database
        self._only = only
        self._padded: set[bytes] = set()

    def fetch(self, key: bytes) -> Iterable[bytes]:
        stored = self._database.fetch(key)
        if self._only is not None:
            stored = [choices_to_bytes(self._only)]
        values = [value + self._UNREAD for value in stored]
        self._padded.update(values)
        return values

    def save(self, key: bytes, value: bytes) -> None:
        self._database.save(key, value)

    def delete(self, key: bytes, value: bytes) -> None:
        if value in self._padded:
            value = value.removesuffix(self._UNREAD)
        self._database.delete(key, value)


def current_choices() -> Choices:
    """Those of the example that Hypothesis has just drawn."""
    return tuple(current_build_context().data.choices)


def neighbouring_choices() -> tuple[list[Choices], list[Choices]]:
    """The choices that are one step simpler than this example's, and one step less simple."""
    # Each is a `ChoiceNode`, of `hypothesis.internal.conjecture.choice`.
    nodes = current_build_context().data.nodes
    choices = current_choices()
    simpler: list[Choices] = []
    further: list[Choices] = []
    for position, node in enumerate(nodes):
        if node.type != "integer" or node.was_forced:
            continue
        value: Any = node.value
        for neighbour in (value - 1, value + 1):
            if not _is_within(neighbour, node.constraints):
                continue
            changed = (*choices[:position], neighbour, *choices[position + 1 :])
            if abs(neighbour) < abs(value):
                simpler.append(changed)
            else:
                further.append(changed)
    return simpler, further


def _is_within(number: int, constraints: Any) -> bool:
    low = constraints["min_value"]
    high = constraints["max_value"]
    if low is not None and number < low:
        return False
    return high is None or number <= high


@contextmanager
def observing(
    record: Callable[[tuple[str, ...], dict[str, Any], dict[str, float]], None],
) -> Iterator[None]:
    """Run one example in a rank as Hypothesis would, and record its notes, events and targets."""
    __tracebackhide__ = True
    data = current_build_context().data
    notes: list[object] = []
    try:
        with (
            local_settings(_with_notes_shown(hypothesis.settings.default)),
            with_reporter(notes.append),
            deterministic_PRNG(),
        ):
            yield
    finally:
        record(tuple(map(str, notes)), dict(data.events), dict(data.target_observations))
        data.events.clear()
        data.target_observations.clear()


@functools.lru_cache(maxsize=1)
def _with_notes_shown(settings: Any) -> Any:
    return hypothesis.settings(settings, verbosity=Verbosity.normal)


class WeightedIntegers(st.SearchStrategy[int]):
    """A strategy for integers in a range, of which some are favoured.

    It makes one choice, unlike `integers() | sampled_from()`, so that a favoured value shrinks too.
    Only the internal `ConjectureData.draw_integer` takes weights.
    """

    def __init__(self, low: int, high: int, weights: dict[int, float]) -> None:
        super().__init__()
        self._low = low
        self._high = high
        self._weights = weights

    def do_draw(self, data: ConjectureData) -> int:
        return data.draw_integer(self._low, self._high, weights=self._weights)

    def __repr__(self) -> str:
        return f"sizes({self._low}, {self._high})"
