"""`bisect --env`: the fewest variables that flip the test."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from pytest_cudarepro._bisect import search, variables
from pytest_cudarepro._bisect.confirmation import confirm
from pytest_cudarepro._bisect.ends import Ends, EndsAlike, ends_of
from pytest_cudarepro._bisect.setting import Setting, SettingTrial, in_words
from pytest_cudarepro._bisect.trials import SearchTrials
from pytest_cudarepro._isolation.protocol.messages import RANK_VARIABLES
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, shown
from pytest_cudarepro._util.text import counted

_OF_THE_MACHINE = re.compile(
    r"_|PATH|HOME|(?:OLD)?PWD|SHELL|SHLVL|USER|LOGNAME|HOSTNAME|TMPDIR|VIRTUAL_ENV|PYTHONHOME"
    r"|CUDA_VISIBLE_DEVICES|(?:PYTEST|CUDAREPRO|TORCHELASTIC)_\w+"
)
_SEARCH_PATHS = ("PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD")
_OVERRIDDEN = "the plugin or the test's own set-up overrides that"


class VariableSearch:
    """A search among the variables of a file or a capture.

    Making it reads the variables, and says which of them cannot be tried. `answer` then runs the
    test with none and with all, narrows them down, and confirms what it has found. It may be
    called again after `trials.forget()`.
    """

    def __init__(self, *, nodeid: str, repeat: int | None, path: Path) -> None:
        found = variables.read(path)
        self._values: dict[str, str] = {}
        self._left_out: list[str] = []
        reasons = dict(found.left_out)
        for name, value in found.values.items():
            if name in RANK_VARIABLES or _OF_THE_MACHINE.fullmatch(name):
                reasons[name] = "the launcher or the machine sets that"
            elif name in _SEARCH_PATHS and os.environ.get(name) == value:
                reasons[name] = "every trial needs that path"
            else:
                self._values[name] = value
        self._leave_out(reasons)
        for note in found.notes:
            warn(f"note: {note}")
        if not self._values:
            hint = "expected lines such as NAME=value"
            if self._left_out:
                hint = self._hint_at_what_was_left_out()
            raise BadInput(f"{path} has no variables that can be tried; {hint}")

        # The file's time and size stand for the values, which may be secret.
        status = path.stat()
        identity = list(self._values), status.st_mtime_ns, status.st_size
        self.trials = SearchTrials(nodeid, repeat, identity)
        self.trials.doubt(_key([]), _key(self._values))

    def answer(self) -> search.Answer:
        ends = self._try_ends()
        all_names = list(self._values)
        names = search.fewest(all_names, lambda chosen: ends.flips(self._trial(chosen).result))

        # Each variable of the answer must be seen to matter, so it is also run without each one.
        choices: list[list[str]] = [[]]
        for missing in names:
            choices.append([name for name in names if name != missing])
        choices += [names, all_names]
        decisive = {f"with {_label(chosen, most=len(names))}": chosen for chosen in choices}
        confirm(
            {label: self._trial(chosen).result for label, chosen in decisive.items()},
            lambda label: self.trials.again(label, partial(self._run, decisive[label])),
        )
        return self._describe(names)

    def _try_ends(self) -> Ends:
        ends = {"without the file's variables": [], "with all of them": list(self._values)}
        trials = {}
        for end, names in ends.items():
            trials[end] = self._trial(names)
            # They stay in the search, since a conftest may act on one before it changes it.
            self._leave_out(dict.fromkeys(trials[end].overridden, _OVERRIDDEN))
        try:
            return ends_of(trials)
        except EndsAlike as error:
            if not self._left_out:
                raise
            raise BadInput(f"{error}; {self._hint_at_what_was_left_out()}") from None

    def _describe(self, names: Sequence[str]) -> search.Answer:
        result = self._trial(names).result
        if len(names) == 1:
            lines = [f"With this variable, the test {in_words(result)}"]
        else:
            lines = [f"With these {len(names)} variables together, the test {in_words(result)}"]
        values = {name: shown(name, self._values[name]) for name in names}
        for name, value in values.items():
            if value is None:
                lines.append(f"{name}={HIDDEN}")
            else:
                lines.append(f"{name}={value}")
        if len(names) < len(self._values):
            warn("note: the search assumes one flip; other variables may flip the test as well")
        fields = {
            "variables": values,
            "change": search.change_to(result),
            "left_out": sorted(set(self._left_out).difference(names)),
        }
        return search.Answer(fields=fields, lines=lines)

    def _leave_out(self, reasons: Mapping[str, str]) -> None:
        """Tell the user of those that are new, with one note for each reason."""
        names_by_reason: dict[str, list[str]] = {}
        for name, reason in reasons.items():
            if name not in self._left_out:
                self._left_out.append(name)
                names_by_reason.setdefault(reason, []).append(name)
        for reason, names in names_by_reason.items():
            warn(f"note: left out {search.listed(names)}, as {reason}")

    def _hint_at_what_was_left_out(self) -> str:
        return f"the cause may be in what was left out: {search.listed(self._left_out)}"

    def _trial(self, names: Sequence[str]) -> SettingTrial:
        return self.trials.once(_key(names), _label(names, most=3), partial(self._run, names))

    def _run(self, names: Sequence[str]) -> SettingTrial:
        # The user's own shell may have run the file, so its values are first taken out.
        environ = {}
        for name, value in os.environ.items():
            if self._values.get(name) != value:
                environ[name] = value
        own_path = environ.get("PYTHONPATH")
        for name in names:
            environ[name] = self._values[name]
        if "PYTHONPATH" in names and own_path:  # It may be what leads pytest to the plugin.
            environ["PYTHONPATH"] += os.pathsep + own_path

        hidden = []
        for name, value in self._values.items():
            if value and shown(name, value) is None:
                hidden.append(value)
        return self.trials.run(Setting(environ=environ, watched=self._values, hidden=hidden))


def _key(names: Iterable[str]) -> str:
    return " ".join(sorted(names))


def _label(names: Sequence[str], most: int) -> str:
    if 0 < len(names) <= most:
        return ", ".join(names)
    return counted(len(names), "variable")
