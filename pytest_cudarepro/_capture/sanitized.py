"""The findings of the plugin's own sanitizers in a capture: while its job runs, and afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from pytest_cudarepro._capture import folder as folders
from pytest_cudarepro._capture.analysis import CaptureAnalysis
from pytest_cudarepro._capture.recording import Host, content_of
from pytest_cudarepro._explain.triage import SanitizerFacts
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._findings import failures, ledgers
from pytest_cudarepro._findings.judge import Judge
from pytest_cudarepro._findings.records import Finding, Verdict
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util import own_files
from pytest_cudarepro._util.unpatched import time

_VERDICT = "verdict.json"
_SAVE_SECONDS = 2.0


class LiveJudge:
    """It keeps the first findings before the ledgers overwrite them.

    Of the hosts that share a folder, only the first judges, and it reads the ledgers of all.
    """

    def __init__(self, host_folder: Path) -> None:
        self._folder = host_folder
        self._judge = Judge([host_folder])
        self._is_on = host_folder.name == f"{names.HOST_PREFIX}0"
        self._saved_at = 0.0
        self._saved_findings = 0
        self._has_told = False

    @property
    def has_a_finding(self) -> bool:
        return any(finding.is_certain for finding in self._judge.findings)

    def look(self, *, is_final: bool = False) -> None:
        if not self._is_on:
            return
        try:
            self._look(is_final)
        except Exception as error:  # the job matters more
            self._is_on = False
            asked.note_fault(self._folder, f"{type(error).__name__}: {error}")

    def _look(self, is_final: bool) -> None:
        judge = self._judge
        is_due = is_final or time.monotonic() - self._saved_at > _SAVE_SECONDS
        if is_due:
            judge.ledgers.folders = folders.host_folders(self._folder.parent)
        judge.look()
        if not (is_due or len(judge.findings) > self._saved_findings):
            return
        judge.remove_finished_ledgers(of_ranks_too=False)
        content = msgspec.json.encode(judge.verdict(is_final=is_final))
        own_files.replace_atomically(
            self._folder / names.SANITIZERS / _VERDICT, content, mode=0o600
        )
        self._saved_at, self._saved_findings = time.monotonic(), len(judge.findings)
        if not (self._has_told or is_final) and (found := failures.of_findings(judge.findings)):
            self._has_told = True
            names.warn(f"the job goes on after a finding: {found.summary}")


def with_findings(analysis: CaptureAnalysis) -> tuple[CaptureAnalysis, SanitizerFacts | None]:
    """The analysis in the light of the findings, if the capture has asked for any sanitizer."""
    hosts = [host for host in analysis.capture.hosts if host.job.sanitize]
    if not hosts:
        return analysis, None
    verdict = _verdict_of(hosts)
    faults = verdict.faults
    if not faults and any(asked.has_a_fault(host.folder) for host in hosts):
        faults = ["the warning in the job's output has the reason"]
    facts = SanitizerFacts(
        tools=sorted({tool for host in hosts for tool in host.job.sanitize}),
        counts=verdict.counts,
        findings=sum(alike[0].is_certain for alike in failures.by_topic(verdict.findings)),
        warnings=failures.warnings_of(verdict.findings),
        faults=faults,
    )
    found = failures.of_findings(verdict.findings)
    if found is None:
        return analysis, facts
    failure = failures.together(_named(found, verdict, analysis), analysis.failure)
    world = analysis.family.world_of(failure.number) or analysis.world
    return replace(analysis, failure=failure, world=world), facts


def _named(found: Failure, verdict: Verdict, analysis: CaptureAnalysis) -> Failure:
    """With the name that the rest of the report has for its process."""
    certain = [finding for finding in verdict.findings if finding.is_certain]
    blamed = failures.by_topic(certain)[0][0].blamed
    number = analysis.family.number_of(blamed.name) if blamed else None
    if number is None:
        return found
    return replace(found, rank=number).named(analysis.family.roster)


def _verdict_of(hosts: Sequence[Host]) -> Verdict:
    """What the live judges have saved, with what the ledgers still hold if they missed any."""
    folders_of_hosts = [host.folder for host in hosts]
    verdicts = list(filter(None, map(_saved_in, folders_of_hosts)))
    present = {path.stem for path in ledgers.paths_in(folders_of_hosts)}
    if len(hosts) > 1 or not any(one.is_final and present <= {*one.ledgers} for one in verdicts):
        judge = Judge(folders_of_hosts)
        judge.look()
        verdicts.append(judge.verdict(is_final=not any(host.is_live for host in hosts)))
    findings: dict[object, Finding] = {}
    for verdict in verdicts:
        for finding in verdict.findings:
            key = finding.topic, finding.is_certain, finding.blamed and finding.blamed.name
            findings.setdefault(key, finding)
    fullest = max(
        verdicts, key=lambda one: (one.counts.get("results", 0), sum(one.counts.values()))
    )
    faults = dict.fromkeys(fault for verdict in verdicts for fault in verdict.faults)
    return Verdict(findings=list(findings.values()), counts=fullest.counts, faults=list(faults))


def _saved_in(folder: Path) -> Verdict | None:
    path = folder / names.SANITIZERS / _VERDICT
    if not path.exists():
        return None
    try:
        return msgspec.json.decode(content_of(path), type=Verdict)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return Verdict(faults=[f"{path} is damaged, so early findings may be lost"])
