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
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

from pytest_cudarepro._commands.console import warn
from pytest_cudarepro._isolation.child import reaper
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, without_secrets
from pytest_cudarepro._util.text import one_line

RESULT_VARIABLE, PACKAGE_VARIABLE = "CUDAREPRO_TRIAL_RESULT", "CUDAREPRO_TRIAL_PACKAGE"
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


class Trials:
    """It keeps each outcome in a file until the search has ended, so that a search can go on."""

    def __init__(self, nodeid: str, repeat: int | None, search: object) -> None:
        """`search` is what sets this search apart from others, without any secret."""
        self._nodeid, self._repeat = nodeid, repeat
        self.count = 0
        self._known: dict[str, Outcome] = {}
        file = Path(nodeid.partition("::")[0])
        source = file.read_bytes() if file.is_file() else b""
        key = digest(os.getcwd(), sys.prefix, nodeid, source, repeat, search)
        self._path = cache_folder() / "searches" / f"{key}.json"
        with suppress(OSError, msgspec.DecodeError):
            if time.time() - self._path.stat().st_mtime < _REMEMBERED_SECONDS:
                self._known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Outcome])
                warn(
                    f"going on with an interrupted search, of which {len(self._known)} trials are"
                    f" known"
                )

    def outcome(self, key: str, label: str, run: Callable[[], Outcome]) -> Outcome:
        if key not in self._known:
            self._known[key] = outcome = run()
            self.count += 1
            warn(f"trial {len(self._known)}, {label}: {outcome}")
            with suppress(OSError):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._path.write_bytes(msgspec.json.encode(self._known))
        return self._known[key]

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def run(self, environ: Mapping[str, str], hidden: Collection[str] = ()) -> Outcome:
        """`hidden` has values that no outcome may quote."""
        command = [sys.executable, "-m", "pytest", "-ppytest_cudarepro._commands.bisect.probe"]
        command += ["-n0", "--no-header", "--tb=no"]
        if self._repeat:
            command += [f"--cudarepro-repro-repeat={self._repeat}", "--cudarepro-cuda-isolate"]
        with tempfile.TemporaryDirectory() as folder:
            result, log = Path(folder, "result.json"), Path(folder, "log")
            with log.open("wb") as output:
                _wait_for(
                    subprocess.Popen(
                        [*command, "--", self._nodeid],
                        env={**environ, RESULT_VARIABLE: str(result)},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        preexec_fn=_prepare,
                    )
                )
            if not result.exists():
                error = re.search(
                    r"(?:error|ERROR|\w+Error): [\w -]{0,60}", log.read_text(errors="replace")
                )
                return Outcome(
                    "other", f"pytest did not start ({error[0] if error else 'it has died'})"
                )
            found = msgspec.convert(json.loads(result.read_text()), Outcome)
        self._check(found)
        text = without_secrets(found.text, environ)
        for value in hidden if found.outcome == "other" else ():
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
        return msgspec.structs.replace(found, text=text, tests=None)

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


def _prepare() -> None:
    reaper.signal_when_orphaned(signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))


def _wait_for(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait()
    finally:
        process.kill()  # its guardians then end its ranks
        process.wait()
