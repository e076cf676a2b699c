"""`bisect --env`: the fewest variables that flip the test."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from functools import partial

from pytest_cudarepro._bisect import search, variables
from pytest_cudarepro._bisect.confirmation import confirm
from pytest_cudarepro._bisect.ends import Ends, EndsAlike, try_ends
from pytest_cudarepro._bisect.trials import Outcome, Setting, Trials
from pytest_cudarepro._isolation.protocol.messages import RANK_VARIABLES
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, shown
from pytest_cudarepro._util.text import counted

_NOT_THE_TESTS = re.compile(
    r"_|PATH|HOME|(?:OLD)?PWD|SHELL|SHLVL|USER|LOGNAME|HOSTNAME|TMPDIR|VIRTUAL_ENV|PYTHONHOME"
    r"|CUDA_VISIBLE_DEVICES|(?:PYTEST|CUDAREPRO|TORCHELASTIC)_\w+"
)
_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_OVERRIDDEN = "the plugin or the test's own set-up overrides that"


class VariableSearch:
    def __init__(self, options: Namespace) -> None:
        found = variables.read(options.env)
        self._values: dict[str, str] = {}
        self._left_out: dict[str, str] = {}
        left_out = dict(found.left_out)
        for name, value in found.values.items():
            if name in RANK_VARIABLES or _NOT_THE_TESTS.fullmatch(name):
                left_out[name] = "the launcher or the machine sets that"
            elif name in _PATHS and os.environ.get(name) == value:
                left_out[name] = "every trial needs that path"
            else:
                self._values[name] = value
        self._leave_out(left_out)
        for note in found.notes:
            warn(f"note: {note}")
        if not self._values:
            raise BadInput(
                f"{options.env} has no variables that can be tried;"
                f" {self._blind_spot() or 'expected lines such as NAME=value'}"
            )
        status = options.env.stat()
        identity = list(self._values), status.st_mtime_ns, status.st_size
        self.trials = Trials(options.nodeid, options.repeat, identity)
        self.trials.doubt(_key([]), _key(self._values))

    def answer(self) -> search.Answer:
        ends = self._try_ends()
        names = search.fewest([*self._values], lambda names: ends.flips(self._outcome(names)))
        # Each variable of the answer must be seen to matter, so it is also run without each one.
        lacking_one = [[name for name in names if name != missing] for missing in names]
        decisive = {
            f"with {_label(chosen, most=len(names))}": chosen
            for chosen in ([], *lacking_one, names, [*self._values])
        }
        confirm(
            {label: self._outcome(chosen) for label, chosen in decisive.items()},
            lambda label: self.trials.again(label, partial(self._run, decisive[label])),
        )
        return self._describe(names)

    def _try_ends(self) -> Ends:
        def run(names: Sequence[str]) -> Outcome:
            outcome = self._outcome(names)
            # They stay in the search, since a conftest may act on one before it changes it.
            self._leave_out(dict.fromkeys(outcome.overridden, _OVERRIDDEN))
            return outcome

        ends = {"without the file's variables": [], "with all of them": [*self._values]}
        try:
            return try_ends(self.trials, {end: partial(run, names) for end, names in ends.items()})
        except EndsAlike as error:
            raise BadInput("; ".join(filter(None, [str(error), self._blind_spot()]))) from None

    def _describe(self, names: Sequence[str]) -> search.Answer:
        outcome = self._outcome(names)
        values = {name: shown(name, self._values[name]) for name in names}
        these = "this variable" if len(names) == 1 else f"these {len(names)} variables together"
        lines = [f"With {these}, the test {outcome}"]
        lines += [f"{name}={HIDDEN if value is None else value}" for name, value in values.items()]
        if len(names) < len(self._values):
            warn("note: the search assumes one flip; other variables may flip the test as well")
        fields = {
            "variables": values,
            "change": "introduced" if outcome.outcome == "failed" else "fixed",
            "left_out": sorted(self._left_out.keys() - names),
        }
        return search.Answer(fields, lines)

    def _leave_out(self, reasons: dict[str, str]) -> None:
        news = {name: reason for name, reason in reasons.items() if name not in self._left_out}
        self._left_out |= news
        for reason in dict.fromkeys(news.values()):
            names = [name for name in news if news[name] == reason]
            warn(f"note: left out {search.listed(names)}, as {reason}")

    def _blind_spot(self) -> str:
        if not self._left_out:
            return ""
        return f"the cause may be in what was left out: {search.listed(self._left_out)}"

    def _outcome(self, names: Sequence[str]) -> Outcome:
        return self.trials.outcome(_key(names), _label(names, most=3), partial(self._run, names))

    def _run(self, names: Sequence[str]) -> Outcome:
        values = self._values
        # The user's own shell may have run the file.
        base = {name: value for name, value in os.environ.items() if values.get(name) != value}
        chosen = {name: values[name] for name in names}
        if "PYTHONPATH" in chosen and base.get("PYTHONPATH"):  # it may lead pytest to the plugin
            chosen["PYTHONPATH"] += os.pathsep + base["PYTHONPATH"]
        hidden = [value for name, value in values.items() if value and shown(name, value) is None]
        return self.trials.run(Setting(environ=base | chosen, watched=values, hidden=hidden))


def _key(names: Iterable[str]) -> str:
    return " ".join(sorted(names))


def _label(names: Sequence[str], most: int) -> str:
    return ", ".join(names) if 0 < len(names) <= most else counted(len(names), "variable")
