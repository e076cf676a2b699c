"""The templates that the parent keeps alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

from pytest_cudarepro._isolation.parent.fork_server_handle import (
    ANSWER_SECONDS,
    ForkServerLost,
    Template,
)
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.start_up import (
    Imports,
    InvocationMaker,
    PoolSettings,
    TemplateKey,
)
from pytest_cudarepro._isolation.protocol.messages import RANK_VARIABLES, PytestInvocation

MAX_TEMPLATES = 4
_LEAST_ANSWER_SECONDS = 10


class TemplateCache:
    """The live templates, by their keys. The key `None` is for one that imports not even torch.

    A template is started when it is first asked for, and anew if it has died through no fault of
    its own. When there would be more than `MAX_TEMPLATES`, those that were used longest ago are
    closed, but never one that the present test needs.

    A module that turns out to be unfit for preloading is left out of all later templates.
    """

    def __init__(
        self, settings: PoolSettings, invocations: InvocationMaker, notify: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._invocations = invocations
        self._notify = notify
        self._unfit_modules: set[str] = set()
        self._templates: dict[TemplateKey | None, Template] = {}
        """The one that was used last comes last."""
        self._started: list[Template] = []
        """Also those that have been closed, until their processes are known to be gone."""
        self._numbers = count()

    def __getitem__(self, key: TemplateKey) -> Template:
        return self._templates[key]

    @property
    def has_survivors(self) -> bool:
        self._started = [
            template for template in self._started if not template.closed or template.lingers
        ]
        return any(template.closed for template in self._started)

    def start(self, key: TemplateKey | None) -> Template:
        """The template for this key, which may still be importing."""
        template = self._templates.pop(key, None)
        if template and (template.closed or template.has_died_blamelessly()):
            template.close()
            template = None
        if template is None:
            template = self._new_template(key)
            self._started.append(template)
        self._templates[key] = template
        return template

    def ready(
        self, keys: Sequence[TemplateKey | None], later: Sequence[TemplateKey] = ()
    ) -> list[Template]:
        """A ready template for each key. They are all started before any is waited for.

        The templates in `later` are only started.
        """
        while True:
            self._make_room({*keys, *later})
            templates = {key: self.start(key) for key in dict.fromkeys(keys)}
            for key in later:
                self.start(key)
            try:
                if all(self._wait_for(template) for template in templates.values()):
                    return [templates[key] for key in keys]
            except HarnessError:
                for template in templates.values():  # or the next test would get the same error
                    if not template.ready:
                        template.close()
                raise

    def close(self) -> None:
        while self._templates:
            _, template = self._templates.popitem()
            template.close()

    def _make_room(self, needed: set[TemplateKey | None]) -> None:
        idle = [key for key in self._templates if key not in needed]
        while idle and len(idle) + len(needed) > MAX_TEMPLATES:
            self._templates.pop(idle.pop(0)).close()

    def _new_template(self, key: TemplateKey | None) -> Template:
        settings = self._settings
        modules = self._modules_of(key)
        if key is None:
            key = TemplateKey(env=(), draw=0)
        variables = {**settings.environ, **dict.fromkeys(RANK_VARIABLES), **dict(key.env)}
        invocation = self._invocations.make(Imports(template=key, variables=key.env))
        assert isinstance(invocation, PytestInvocation)
        answer_seconds = max(settings.startup_timeout, _LEAST_ANSWER_SECONDS)
        return Template(
            invocation=invocation,
            modules=modules,
            environ={name: value for name, value in variables.items() if value is not None},
            lease_file=settings.lease_file,
            log=settings.folder / f"template-{next(self._numbers)}.log",
            answer_seconds=min(answer_seconds, ANSWER_SECONDS),
        )

    def _modules_of(self, key: TemplateKey | None) -> list[str]:
        if key is None:
            return []
        modules = ["torch"]
        if not key.is_plain:
            modules += self._settings.harness_preload
        modules += [*self._settings.own_preload, *self._settings.preload]
        return [module for module in dict.fromkeys(modules) if module not in self._unfit_modules]

    def _wait_for(self, template: Template) -> bool:
        """Wait for its imports. Returns false if it must be started again, with less to preload."""
        seconds = self._settings.startup_timeout
        try:
            ready = template.wait_until_ready(seconds)
        except EOFError:
            raise ForkServerLost(template, "died while starting") from None
        except TimeoutError:
            raise ForkServerLost(template, f"did not start in {seconds:g} s") from None
        if not ready.problem:
            return True
        template.close()
        if ready.unfit_module is None:
            raise HarnessError(f"{ready.problem}; {ready.remedy}")
        if ready.unfit_module not in self._unfit_modules:
            self._unfit_modules.add(ready.unfit_module)
            self._notify(f"cudarepro_preload: {ready.problem}, so it was not preloaded")
        return False
