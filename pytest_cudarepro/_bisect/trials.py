"""The trials of one search: counting them, showing them, and remembering their results."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from pytest_cudarepro._bisect.cache import cache_folder, digest
from pytest_cudarepro._bisect.setting import Setting, SettingTrial, in_words, try_setting
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput

_REMEMBERED_SECONDS = 24 * 3600


class SearchTrials:
    """The trials of one search, each under a key that stands for its setting.

    Each result is stored in the cache at once, so that the same command can go on after an
    interruption. `forget` removes them once the search has ended. A result from the cache only
    steers the search: both ends are run anew, and so are the settings on which the answer rests.
    """

    def __init__(self, nodeid: str, repeat: int | None, identity: object) -> None:
        """`identity` is what sets this search apart from others, without any secret."""
        self._nodeid = nodeid
        self._repeat = repeat
        self.count = 0
        self.confirmations = 0

        test_file = Path(nodeid.partition("::")[0])
        source = b""
        if test_file.is_file():
            source = test_file.read_bytes()
        name = digest([os.getcwd(), sys.prefix, nodeid, source, repeat, identity])
        self._path = cache_folder() / "searches" / f"{name}.json"
        self._known = self._load()
        self.is_resumed = bool(self._known)
        if self.is_resumed:
            warn(
                f"going on with an interrupted search, of which {len(self._known)} trials are known"
            )

    def once(self, key: str, label: str, run: Callable[[], SettingTrial]) -> SettingTrial:
        """Run a trial unless it is known. Of one that is known, only the result is left."""
        if key in self._known:
            return SettingTrial(result=self._known[key])
        trial = run()
        self._known[key] = trial.result
        self.count += 1
        warn(f"trial {len(self._known)}, {label}: {in_words(trial.result)}")
        self._store()
        return trial

    def again(self, label: str, run: Callable[[], SettingTrial]) -> TrialResult:
        """Run a trial to confirm the answer. It is never taken from memory."""
        result = run().result
        self.confirmations += 1
        warn(f"confirmation {self.confirmations}, {label}: {in_words(result)}")
        return result

    def doubt(self, *keys: str) -> None:
        """Have these tried again, as the code may have changed since an interruption."""
        for key in keys:
            self._known.pop(key, None)

    def forget(self) -> None:
        self._known = {}
        self.is_resumed = False
        with suppress(OSError):
            self._path.unlink()

    def run(self, setting: Setting) -> SettingTrial:
        trial = try_setting(setting, self._nodeid, self._repeat)
        # In a later trial, it is the setting that has changed the test's id or left it out.
        if self._known or trial.nodeids is None or len(trial.nodeids) == 1:
            return trial
        if not trial.nodeids:
            raise BadInput(f"{self._nodeid} selects no test")
        some = ", ".join(trial.nodeids[:5])
        raise BadInput(
            f"{self._nodeid} selects {len(trial.nodeids)} tests; give one, such as {some}"
        )

    def _load(self) -> dict[str, TrialResult]:
        with suppress(OSError, msgspec.DecodeError):
            age = time.time() - self._path.stat().st_mtime
            if age < _REMEMBERED_SECONDS:
                return msgspec.json.decode(self._path.read_bytes(), type=dict[str, TrialResult])
        return {}

    def _store(self) -> None:
        # What has kept a trial from telling anything, such as the network, may be over next time.
        telling = {key: result for key, result in self._known.items() if result.has_run}
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.write_bytes(msgspec.json.encode(telling))
