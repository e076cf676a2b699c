"""`bisect --package`: the neighbouring releases between which the test flips."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from contextlib import suppress
from functools import partial

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect import search
from pytest_cudarepro._bisect.confirmation import confirm
from pytest_cudarepro._bisect.ends import try_ends
from pytest_cudarepro._bisect.packages.choice import installer_for
from pytest_cudarepro._bisect.packages.installer import CannotInstall
from pytest_cudarepro._bisect.packages.misfits import path_with
from pytest_cudarepro._bisect.packages.overlay import Overlay, Overlays
from pytest_cudarepro._bisect.trials import Outcome, Setting, Trials
from pytest_cudarepro._hardware.versions import of_distribution
from pytest_cudarepro._util.console import warn
from pytest_cudarepro._util.errors import BadInput


class ReleaseSearch:
    def __init__(self, options: Namespace) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", options.package):
            raise BadInput(f"--package {options.package!r:.60}: expected a distribution's name")
        low, high = _version("--from", options.first), _version("--to", options.last)
        if low >= high:
            raise BadInput(
                f"--from {options.first} must be an earlier release than --to {options.last}"
            )
        self._package = canonicalize_name(options.package)
        self._installer = installer_for(self._package, options.installer)
        self._overlays = Overlays(self._package, self._installer)
        self._releases = self._releases_between(low, high)
        self._outcomes: dict[str, Outcome] = {}
        self._notes: set[str] = set()
        identity = self._package, self._overlays.environment
        self.trials = Trials(options.nodeid, options.repeat, identity)
        self.trials.doubt(self._releases[0], self._releases[-1])

    def answer(self) -> search.Answer:
        self._outcomes.clear()
        first, *inner, last = self._releases
        ends = try_ends(
            self.trials, {self._on(end): partial(self._outcome, end) for end in (first, last)}
        )
        # A pre-release is tried only as an end.
        finals = [release for release in inner if not Version(release).is_prerelease]
        before, after, between = search.neighbours(
            [first, *finals, last], lambda release: ends.flips(self._outcome(release))
        )
        decisive = {self._on(release): release for release in (first, before, after, last)}
        confirm(
            {label: self._outcome(release) for label, release in decisive.items()},
            lambda label: self.trials.again(label, partial(self._run, decisive[label])),
        )
        return self._describe(before, after, between)

    def _describe(self, before: str, after: str, between: list[str]) -> search.Answer:
        package, outcomes = self._package, self._outcomes
        change = "fixed" if outcomes[after].outcome == "passed" else "introduced"
        silent = [
            release
            for release in self._releases
            if release in outcomes
            and not any(outcomes[release].is_like(outcomes[side]) for side in (before, after))
        ]
        not_tried = [release for release in self._releases if release not in outcomes]
        lines = [f"On {package} {side}, the test {outcomes[side]}" for side in (before, after)]
        if between:
            lines.append(
                f"It may have flipped earlier, as these tell nothing: {search.listed(between)}"
            )
        if elsewhere := [release for release in silent if release not in between]:
            lines.append(f"These releases tell nothing: {search.listed(elsewhere)}")
        lines.append(
            "The search assumes one flip, and cannot see a release that your index does not list."
        )
        if not_tried:
            lines.append(
                f"It may also flip at these, which were not tried: {search.listed(not_tried)}"
            )
        lines.append(f"{change}_in={json.dumps({package: after})}")
        fields = {
            "package": package,
            "before": before,
            "after": after,
            "change": change,
            "untested": between,
            "unseen": [release for release in self._releases if release in {*silent, *not_tried}],
        }
        return search.Answer(fields, lines)

    def _releases_between(self, low: Version, high: Version) -> list[str]:
        listed = self._installer.releases(self._package, low, high)
        with suppress(InvalidVersion):
            listed.add(Version(of_distribution(self._package) or ""))
        known = {Version(version.public) for version in listed}
        for end in (low, high):
            if end not in known:
                self._fetch_unlisted(end, sorted(known))
        # The union keeps the index's spelling of an end, such as 1.0 for 1.
        return [str(version) for version in sorted(known | {low, high}) if low <= version <= high]

    def _fetch_unlisted(self, end: Version, known: list[Version]) -> None:
        """An installer may still take a release that it does not list, if that is pinned."""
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
            raise BadInput(
                f"on {index}, {self._package} has no release {end}; the nearest are"
                f" {search.listed(earlier[-2:] + later[:2])}"
            ) from None

    def _on(self, release: str) -> str:
        return f"on {self._package} {release}"

    def _outcome(self, release: str) -> Outcome:
        label = f"{self._package} {release}"
        self._outcomes[release] = self.trials.outcome(release, label, partial(self._run, release))
        return self._outcomes[release]

    def _run(self, release: str) -> Outcome:
        try:
            overlay = self._overlays.of(release)
        except CannotInstall as error:
            return Outcome("other", str(error))
        if overlay is None:
            return self.trials.run(Setting(environ=os.environ))
        self._note_misfits(release, overlay)
        return self.trials.run(
            Setting(
                environ={**os.environ, "PYTHONPATH": path_with(overlay.folder)},
                options=[f"-pno:{plugin}" for plugin in overlay.misfits.plugins],
                package=self._package,
            )
        )

    def _note_misfits(self, release: str, overlay: Overlay) -> None:
        plugins = [f"the pytest plugin {plugin}" for plugin in overlay.misfits.plugins]
        names = [*overlay.misfits.distributions, *plugins]
        note = f"note: left out what cannot be imported {self._on(release)}: {search.listed(names)}"
        if names and note not in self._notes:
            self._notes.add(note)
            warn(note)


def _version(option: str, text: str) -> Version:
    try:
        return Version(Version(text).public)
    except InvalidVersion:
        raise BadInput(f"{option} {text!r:.60}: expected a release such as 1.3.0") from None
