"""`bisect --package`: the neighbouring releases between which the test flips."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect import search
from pytest_cudarepro._bisect.confirmation import confirm
from pytest_cudarepro._bisect.ends import ends_of
from pytest_cudarepro._bisect.packages.choice import installer_for
from pytest_cudarepro._bisect.packages.incompatible import environ_with
from pytest_cudarepro._bisect.packages.installer import CannotInstall
from pytest_cudarepro._bisect.packages.overlay import Overlay, OverlayCache
from pytest_cudarepro._bisect.setting import Setting, SettingTrial, in_words
from pytest_cudarepro._bisect.trials import SearchTrials
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput


class ReleaseSearch:
    """A search among the releases of one package, from `first` to `last`.

    Making it lists the releases. `answer` then runs the test at both ends, bisects, and confirms
    what it has found. Each release is fetched when it is first tried. `answer` may be called again
    after `trials.forget()`.
    """

    def __init__(
        self,
        *,
        nodeid: str,
        repeat: int | None,
        package: str,
        first: str,
        last: str,
        installer: str | None,
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", package):
            raise BadInput(f"--package {package!r:.60}: expected a distribution's name")
        low = _version("--from", first)
        high = _version("--to", last)
        if low >= high:
            raise BadInput(f"--from {first} must be an earlier release than --to {last}")

        self._package = canonicalize_name(package)
        self._installer = installer_for(self._package, installer)
        self._overlays = OverlayCache(self._package, self._installer)
        self._releases = self._releases_between(low, high)
        self._results: dict[str, TrialResult] = {}
        self._noted_releases: set[str] = set()
        identity = self._package, self._overlays.environment
        self.trials = SearchTrials(nodeid, repeat, identity)
        self.trials.doubt(self._releases[0], self._releases[-1])

    def answer(self) -> search.Answer:
        self._results.clear()
        first, *inner, last = self._releases
        ends = ends_of({self._label(end): self._trial(end) for end in (first, last)})

        # A pre-release is tried only as an end.
        finals = [release for release in inner if not Version(release).is_prerelease]
        before, after, between = search.neighbours(
            [first, *finals, last], lambda release: ends.flips(self._trial(release).result)
        )

        decisive = {self._label(release): release for release in (first, before, after, last)}
        confirm(
            {label: self._results[release] for label, release in decisive.items()},
            lambda label: self.trials.again(label, partial(self._run, decisive[label])),
        )
        return self._describe(before, after, between)

    def _describe(self, before: str, after: str, between: list[str]) -> search.Answer:
        not_tried = []
        telling_nothing = []
        for release in self._releases:
            result = self._results.get(release)
            if result is None:
                not_tried.append(release)
            elif not any(result.is_like(self._results[side]) for side in (before, after)):
                telling_nothing.append(release)
        elsewhere = [release for release in telling_nothing if release not in between]
        change = search.change_to(self._results[after])

        lines = []
        for side in (before, after):
            lines.append(f"On {self._package} {side}, the test {in_words(self._results[side])}")
        if between:
            lines.append(
                f"It may have flipped earlier, as these tell nothing: {search.listed(between)}"
            )
        if elsewhere:
            lines.append(f"These releases tell nothing: {search.listed(elsewhere)}")
        lines.append(
            "The search assumes one flip, and cannot see a release that your index does not list."
        )
        if not_tried:
            lines.append(
                f"It may also flip at these, which were not tried: {search.listed(not_tried)}"
            )
        lines.append(f"{change}_in={json.dumps({self._package: after})}")

        fields = {
            "package": self._package,
            "before": before,
            "after": after,
            "change": change,
            "untested": between,
            "unseen": sorted(telling_nothing + not_tried, key=Version),
        }
        return search.Answer(fields=fields, lines=lines)

    def _releases_between(self, low: Version, high: Version) -> list[str]:
        listed = self._installer.releases(self._package, low, high)
        installed = of_distribution(self._package)
        if installed:
            with suppress(InvalidVersion):
                listed.add(Version(installed))
        known = {Version(version.public) for version in listed}
        for end in (low, high):
            if end not in known:
                self._fetch_unlisted(end, sorted(known))
        # The union keeps the index's spelling of an end, such as 1.0 for 1.
        versions = sorted(known | {low, high})
        return [str(version) for version in versions if low <= version <= high]

    def _fetch_unlisted(self, end: Version, known: list[Version]) -> None:
        """Try an end all the same, as an installer may take a pinned release that it hides."""
        try:
            self._overlays.of(str(end))
        except CannotInstall:
            index = f"{self._installer.name}'s index"
            if not known:
                raise BadInput(
                    f"{index} has no {self._package} {end} for this Python, or did not answer"
                ) from None
            earlier = [str(version) for version in known if version < end]
            later = [str(version) for version in known if version > end]
            nearest = search.listed(earlier[-2:] + later[:2])
            raise BadInput(
                f"on {index}, {self._package} has no release {end}; the nearest are {nearest}"
            ) from None

    def _label(self, release: str) -> str:
        return f"on {self._package} {release}"

    def _trial(self, release: str) -> SettingTrial:
        trial = self.trials.once(release, f"{self._package} {release}", partial(self._run, release))
        self._results[release] = trial.result
        return trial

    def _run(self, release: str) -> SettingTrial:
        try:
            overlay = self._overlays.of(release)
        except CannotInstall as error:
            return SettingTrial(result=TrialResult(outcome="unknown", reason=str(error)))
        if overlay is None:
            return self.trials.run(Setting(environ=os.environ))
        self._note_what_is_left_out(release, overlay)
        setting = Setting(
            environ=environ_with(overlay.folder),
            options=[f"-pno:{plugin}" for plugin in overlay.incompatible.plugins],
            package=self._package,
        )
        return self.trials.run(setting)

    def _note_what_is_left_out(self, release: str, overlay: Overlay) -> None:
        names = list(overlay.incompatible.distributions)
        names += [f"the pytest plugin {plugin}" for plugin in overlay.incompatible.plugins]
        if names and release not in self._noted_releases:
            self._noted_releases.add(release)
            where = self._label(release)
            warn(f"note: left out what cannot be imported {where}: {search.listed(names)}")


def _version(option: str, text: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise BadInput(f"{option} {text!r:.60}: expected a release such as 1.3.0") from None
