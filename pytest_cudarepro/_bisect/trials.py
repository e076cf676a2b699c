"""Running the test once for each setting, and remembering what came of it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from pytest_cudarepro._util import processes
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, without_secrets
from pytest_cudarepro._util.text import one_line

FOLDER_OPTION = "--cudarepro-trial"
"""It names the private folder through which the probe is told and answers, in the files below."""
ORDER, RESULT, SEEN = "order.json", "result.json", "seen-{}.json"
_MISSING_MODULE = re.compile(r"No module named '[\w.]+'")
_ERROR = re.compile(r"(?:error|ERROR|\w+Error): [\w -]{0,60}")
_MOST_OUTPUT_BYTES = 1 << 20
_REMEMBERED_SECONDS = 24 * 3600


class Outcome(msgspec.Struct, frozen=True):
    outcome: Literal["passed", "failed", "other"]
    text: str = ""
    """How it has failed, or why it tells nothing. No value of a variable is in it."""
    is_repro: bool = False
    """Then its marker has judged that the failure is the bug."""
    rate: str | None = None
    tests: list[str] | None = None
    shadow: str | None = None
    overridden: list[str] = []
    """The watched values that the test lacked although given, or had although withheld."""

    def __str__(self) -> str:
        rate = f" ({self.rate.replace('/', ' of ')} runs failed)" if self.rate else ""
        words = {
            "passed": "passes",
            "failed": f"fails: {self.text}",
            "other": f"tells nothing: {self.text}",
        }
        return one_line(words[self.outcome] + rate, 300)

    def is_like(self, other: Outcome) -> bool:
        is_same_failure = self.is_repro or self.outcome != "failed" or self.text == other.text
        return self.outcome == other.outcome and is_same_failure


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-cudarepro")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What one trial runs with."""

    environ: Mapping[str, str]
    options: Sequence[str] = ()
    """Further options for pytest."""
    package: str | None = None
    """The distribution that is on trial, if it comes from an overlay."""
    watched: Mapping[str, str] = field(default_factory=dict)
    """The variables of the search, with the values that the trial either gives or withholds."""
    hidden: Collection[str] = ()
    """The values that no outcome may quote."""


class Order(msgspec.Struct, frozen=True):
    """What the probe is told."""

    package: str | None
    watched: list[str]


class Trials:
    """It keeps each outcome in a file until the search has ended, so that a search can go on."""

    def __init__(self, nodeid: str, repeat: int | None, search: object) -> None:
        """`search` is what sets this search apart from others, without any secret."""
        self._nodeid, self._repeat = nodeid, repeat
        self.count = self.confirmations = 0
        self.last_output = ""
        self._known: dict[str, Outcome] = {}
        file = Path(nodeid.partition("::")[0])
        source = file.read_bytes() if file.is_file() else b""
        key = digest(os.getcwd(), sys.prefix, nodeid, source, repeat, search)
        self._path = cache_folder() / "searches" / f"{key}.json"
        with suppress(OSError, msgspec.DecodeError):
            if time.time() - self._path.stat().st_mtime < _REMEMBERED_SECONDS:
                self._known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Outcome])
        self.is_resumed = bool(self._known)
        if self.is_resumed:
            warn(
                f"going on with an interrupted search, of which {len(self._known)} trials are known"
            )

    def outcome(self, key: str, label: str, run: Callable[[], Outcome]) -> Outcome:
        if key not in self._known:
            self._known[key] = outcome = run()
            self.count += 1
            warn(f"trial {len(self._known)}, {label}: {outcome}")
            self._store()
        return self._known[key]

    def again(self, label: str, run: Callable[[], Outcome]) -> Outcome:
        """A trial to confirm the answer. It is never taken from memory."""
        outcome = run()
        self.confirmations += 1
        warn(f"confirmation {self.confirmations}, {label}: {outcome}")
        return outcome

    def doubt(self, *keys: str) -> None:
        """Have these tried again, as the code may have changed since an interruption."""
        for key in keys:
            self._known.pop(key, None)

    def forget(self) -> None:
        self._known, self.is_resumed = {}, False
        with suppress(OSError):
            self._path.unlink()

    def run(self, setting: Setting) -> Outcome:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            order = Order(setting.package, list(setting.watched))
            (folder / ORDER).write_bytes(msgspec.json.encode(order))
            self.last_output = _without_values(self._run_pytest(setting, folder), setting)
            if (folder / RESULT).exists():
                found = msgspec.convert(json.loads((folder / RESULT).read_text()), Outcome)
            else:
                found = Outcome("other", f"pytest did not start ({_error_in(self.last_output)})")
            seen = [json.loads(path.read_text()) for path in folder.glob(SEEN.format("*"))]
        self._check(found)
        text = without_secrets(found.text, setting.environ)
        if found.outcome == "other":  # it may quote the reason for a skip
            text = _without_values(text, setting)
        overridden = _overridden(setting, seen)
        return msgspec.structs.replace(found, text=text, tests=None, overridden=overridden)

    def _run_pytest(self, setting: Setting, folder: Path) -> str:
        command = [sys.executable, "-m", "pytest", "-ppytest_cudarepro._bisect.probe"]
        command += [f"{FOLDER_OPTION}={folder}", "-n0", "--no-header", "--tb=short"]
        command += [f"--cudarepro-repro-repeat={self._repeat}"] if self._repeat else []
        with (folder / "log").open("w+b") as output:
            _wait_for(
                subprocess.Popen(
                    [*command, *setting.options, "--", self._nodeid],
                    env=setting.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    preexec_fn=_prepare,
                )
            )
            output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT_BYTES))
            return output.read().decode(errors="replace")

    def _store(self) -> None:
        # What has kept a trial from telling anything, such as the network, may be over next time.
        telling = {key: found for key, found in self._known.items() if found.outcome != "other"}
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(telling))

    def _check(self, found: Outcome) -> None:
        if found.shadow:
            raise BadInput(
                f"{found.shadow} is imported in place of the release on trial; run bisect from"
                f" another folder"
            )
        # Later, it is the setting that has changed the test's id or left it out.
        if found.tests is not None and len(found.tests) != 1 and not self._known:
            if not found.tests:
                raise BadInput(f"{self._nodeid} selects no test")
            some = ", ".join(found.tests[:5])
            raise BadInput(
                f"{self._nodeid} selects {len(found.tests)} tests; give one, such as {some}"
            )


def _without_values(text: str, setting: Setting) -> str:
    text = without_secrets(text, setting.environ)
    for value in setting.hidden:
        if value in text:
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
    return text


def _error_in(output: str) -> str:
    """Only its first words, as the rest may quote a value."""
    error = _MISSING_MODULE.search(output) or _ERROR.search(output)
    return error[0] if error else "it has died"


def _overridden(setting: Setting, seen: Sequence[Mapping[str, str]]) -> list[str]:
    """`seen` has a digest of each variable, from each process that has run the test."""
    names = []
    for name, value in setting.watched.items():
        is_given = setting.environ.get(name) == value
        if any((digests[name] == digest(value)) != is_given for digests in seen):
            names.append(name)
    return names


def _prepare() -> None:
    processes.signal_when_orphaned(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def _wait_for(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait()
    finally:
        process.kill()  # its guardians then end its ranks
        process.wait()
