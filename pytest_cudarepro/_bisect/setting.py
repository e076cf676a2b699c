"""Running the test once with one setting, and keeping secrets out of what comes of it."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_cudarepro._bisect import setting_plugin
from pytest_cudarepro._bisect.cache import digest
from pytest_cudarepro._trials.result import TrialResult
from pytest_cudarepro._trials.running import run_pytest_in_a_subprocess
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.privacy import HIDDEN, without_secrets
from pytest_cudarepro._util.text import one_line

_MISSING_MODULE = re.compile(r"No module named '[\w.]+'")
_ERROR = re.compile(r"(?:error|ERROR|\w+Error): [\w -]{0,60}")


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
    """The values that no result may quote."""


@dataclass(frozen=True, kw_only=True)
class SettingTrial:
    """What has come of one setting. No value of a variable is in it that may be a secret."""

    result: TrialResult
    """If it has not run, it tells the search nothing."""
    output: str = ""
    nodeids: Sequence[str] | None = None
    """The tests that were selected, if that is known."""
    overridden: Sequence[str] = ()
    """The watched variables that the test lacked although given, or had although withheld."""


def try_setting(setting: Setting, nodeid: str, repeat: int | None) -> SettingTrial:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        query = setting_plugin.SettingQuery(package=setting.package, watched=list(setting.watched))
        (folder / setting_plugin.QUERY_FILE).write_bytes(msgspec.json.encode(query))

        arguments = [f"-p{setting_plugin.__name__}", f"{setting_plugin.FOLDER_OPTION}={folder}"]
        arguments += ["-n0", "--no-header", "--tb=short"]
        if repeat:
            arguments.append(f"--cudarepro-repro-repeat={repeat}")
        arguments += [*setting.options, "--", nodeid]
        session, output = run_pytest_in_a_subprocess(arguments, setting.environ)

        _refuse_a_shadow(folder)
        overridden = _overridden(setting, folder)

    output = _without_values(output, setting)
    if session is None:
        reason = f"pytest did not start ({_error_in(output)})"
        return SettingTrial(result=TrialResult(outcome="unknown", reason=reason), output=output)
    return SettingTrial(
        result=_for_the_search(session.trial, setting),
        output=output,
        nodeids=session.nodeids,
        overridden=overridden,
    )


def in_words(result: TrialResult) -> str:
    """What the test does, such as `passes` or `fails: hang`."""
    if result.outcome == "passed":
        text = "passes"
    elif result.outcome == "failed":
        text = f"fails: {result.symptom}"
    else:
        text = f"tells nothing: {result.reason}"
    if result.rate:
        text += f" ({result.rate.replace('/', ' of ')} runs failed)"
    return one_line(text, 300)


def _for_the_search(result: TrialResult, setting: Setting) -> TrialResult:
    """The part of a result that may be shown and stored."""
    doubt = _why_it_tells_nothing(result)
    if doubt is not None:
        reason = _without_values(doubt, setting)
        return TrialResult(outcome="unknown", reason=reason, rate=result.rate)
    # A reason may quote the error's message, of which the symptom has only a checksum.
    symptom = result.symptom
    if symptom:
        symptom = without_secrets(symptom, setting.environ)
    return TrialResult(
        outcome=result.outcome,
        verdict=result.verdict,
        kind=result.kind,
        symptom=symptom,
        rate=result.rate,
    )


def _why_it_tells_nothing(result: TrialResult) -> str | None:
    if result.outcome == "unknown":
        return result.reason
    if result.outcome == "skipped":
        if result.verdict:
            return f"it is skipped: {result.reason}"
        return "it is skipped"
    if result.outcome == "passed":
        return None
    if result.symptom is None:
        return result.reason
    if result.verdict and not result.shows_the_bug:
        return result.symptom
    return None


def _refuse_a_shadow(folder: Path) -> None:
    path = folder / setting_plugin.SHADOW_FILE
    if path.exists():
        raise BadInput(
            f"{os.fsdecode(path.read_bytes())} is imported in place of the release on trial;"
            " run bisect from another folder"
        )


def _overridden(setting: Setting, folder: Path) -> list[str]:
    of_processes = []
    for path in folder.glob(setting_plugin.SEEN_FILES.format("*")):
        of_processes.append(msgspec.json.decode(path.read_bytes(), type=dict[str, str]))
    names = []
    for name, value in setting.watched.items():
        is_given = setting.environ.get(name) == value
        for digests in of_processes:
            is_seen = digests[name] == digest(value)
            if is_seen != is_given:
                names.append(name)
                break
    return names


def _without_values(text: str, setting: Setting) -> str:
    text = without_secrets(text, setting.environ)
    for value in setting.hidden:
        if value in text:
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
    return text


def _error_in(output: str) -> str:
    """The first words of the error that has ended pytest. The rest may quote a value."""
    for pattern in (_MISSING_MODULE, _ERROR):
        error = pattern.search(output)
        if error:
            return error[0]
    return "it has died"
