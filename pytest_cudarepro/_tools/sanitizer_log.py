"""Reading compute-sanitizer's text log, the one format that every version writes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_cudarepro._util.text import one_line

_PREFIX = "========="
_KINDS = {
    r"Invalid __\w+__ (read|write|atomic)": "invalid-access",
    r"Uninitialized __\w+__|Host API uninitialized": "uninitialized-read",
    r"(\w+: )?(\(\w+ Level Programming\) )?(Race reported|Potential \w+ hazard)": "race",
    r"Barrier error|Warpgroup MMA": "barrier-error",
    r"Leaked [\d,]+ bytes": "leak",
    r"Program hit ": "api-error",
}
_SUMMARY = re.compile(
    r"ERROR SUMMARY: ([\d,]+) errors?$|RACECHECK SUMMARY: ([\d,]+) hazards? displayed"
)
_NOT_CHECKED = re.compile(
    "terminated before first instrumented API call|Device not supported|No attachable process"
    "|Could not connect to target|Error launching target|couldn't find exit code"
    "|initialized before the Sanitizer|failed to initialize|unsupported driver version"
    "|Internal Sanitizer Error|Target application doesn't exist|Error reading |Unable to find"
    "|compute-sanitizer will be disabled|Dynamic Parallelism is not supported"
    "|failure to track a kernel launch|didn't track the launch",
    re.IGNORECASE,
)
_DEVICE_REFUSED = re.compile("Device not supported|WDDM debugger interface|Confidential compute")
_KERNEL = re.compile(r"\bat (?!0x)(.+?)\+0x[0-9a-f]+(?: in (\S+:\d+))?")
_OLD_KERNEL = re.compile(r"\bat 0x[0-9a-f]+ in (?:(\S+:\d+):)?(.+)")
_THREAD = re.compile(r"thread \([\d,]+\) in block \([\d,]+\)", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:Address|Access at|Access to|bytes at|__shared__) (0x[0-9a-f]+)")
_PYTHON_FRAME = re.compile(r"Host Frame: \S+ in (.+\.py):(\d+)$", re.MULTILINE)
_MAX_FINDINGS = 1000
# The lines that are kept of one record. Python's frames come last, after dozens of torch's own.
_MOST_LINES = 40
_MOST_WITH_PYTHON_FRAMES = 80


@dataclass(frozen=True, kw_only=True)
class SanitizerFinding:
    """One error that compute-sanitizer has reported. `sanitizer.run` gives these to users."""

    kind: str
    message: str
    kernel: str | None = None
    source: str | None = None
    thread: str | None = None
    address: str | None = None
    text: str = ""
    """Its whole record in the log."""
    count: int = 1
    """How often it was reported, for any thread or address."""

    def launch_in(self, file: Path) -> str | None:
        """The innermost line of this file on the way to the launch. The log gives no folders."""
        for name, line in _PYTHON_FRAME.findall(self.text):
            if name == file.name:
                return f"{name}:{line}"
        return None

    def __str__(self) -> str:
        text = self.message
        if self.kernel and self.kernel not in self.message:
            text += f" in {self.kernel}"
        if self.source and self.source not in self.message:
            text += f" at {self.source}"
        if self.thread:
            text += f" by {self.thread}"
        if self.address:
            text += f", address {self.address}"
        if self.count > 1:
            text += f" ({self.count} times)"
        return text


@dataclass(frozen=True, kw_only=True)
class SanitizerLog:
    """What the log of one process says."""

    findings: tuple[SanitizerFinding, ...] = ()
    unchecked: str | None = None
    """Why the lack of findings proves nothing."""

    @property
    def refused_the_device(self) -> bool:
        if self.unchecked is None:
            return False
        return _DEVICE_REFUSED.search(self.unchecked) is not None


def read(path: Path) -> SanitizerLog:
    try:
        with path.open(errors="replace") as lines:
            return parse(lines)
    except OSError as error:
        return SanitizerLog(unchecked=f"its log cannot be read ({error.strerror})")


def parse(lines: Iterable[str]) -> SanitizerLog:
    findings: dict[object, SanitizerFinding] = {}
    error_counts = []
    refusals: Counter[str] = Counter()
    first_unknown = None
    for record in _records(lines):
        heading = record[0]
        if summary := _SUMMARY.match(heading):
            count = summary[1] or summary[2]
            error_counts.append(int(count.replace(",", "")))
        elif kind := _kind_of(heading):
            _add(findings, _finding(kind, record))
        elif _NOT_CHECKED.search(heading):
            refusals[one_line(heading)] += 1
        elif first_unknown is None and heading != "COMPUTE-SANITIZER":
            first_unknown = record

    # The tool counts each of its refusals as an error.
    undescribed = sum(error_counts) - refusals.total()
    if undescribed > 0 and not findings:
        # It has found a sort of error that is newer than this code.
        if first_unknown is None:
            first_unknown = [f"{undescribed} errors that the log does not describe"]
        findings["other"] = SanitizerFinding(
            kind="other", message=one_line(first_unknown[0]), text="\n".join(first_unknown)
        )

    unchecked = None
    if refusals:
        unchecked = f"it says: {'; '.join(list(refusals)[:3])}"
    elif not error_counts:
        unchecked = "its log has no summary line"
    return SanitizerLog(findings=tuple(findings.values()), unchecked=unchecked)


def _add(findings: dict[object, SanitizerFinding], finding: SanitizerFinding) -> None:
    """Count a finding with an earlier one, if they differ only in threads and addresses."""
    without_addresses = re.sub(r"0x\w+", "", finding.message)
    key = (finding.kind, without_addresses, finding.kernel, finding.source)
    if key in findings:
        first = findings[key]
        findings[key] = replace(first, count=first.count + 1)
    elif len(findings) < _MAX_FINDINGS:
        findings[key] = finding


def _records(lines: Iterable[str]) -> Iterator[list[str]]:
    """The records of a log. A record is a line, with the indented lines that follow it."""
    record: list[str] = []
    for line in lines:
        if not line.startswith(_PREFIX):
            continue
        body = line[len(_PREFIX) : 4096].rstrip()
        if not body.startswith("  ") and record:
            yield record
            record = []
        room = _MOST_LINES
        if _PYTHON_FRAME.search(body):
            room = _MOST_WITH_PYTHON_FRAMES
        if body and len(record) < room:
            record.append(body.strip())
    if record:
        yield record


def _kind_of(heading: str) -> str | None:
    for start, kind in _KINDS.items():
        if re.match(start, heading, re.IGNORECASE):
            return kind
    return None


def kernel_and_source_in(text: str) -> tuple[str | None, str | None]:
    """The source is a file and a line, which only a kernel built with `-lineinfo` has."""
    if place := _KERNEL.search(text):
        return place[1], place[2]
    if place := _OLD_KERNEL.search(text):
        return place[2], place[1]
    return None, None


def _finding(kind: str, record: list[str]) -> SanitizerFinding:
    text = "\n".join(record)
    on_device = text.partition("Saved host backtrace")[0]
    if "is misaligned" in on_device:
        kind = "misaligned-access"
    kernel, source = kernel_and_source_in(on_device)
    thread = address = None
    if found := _THREAD.search(on_device):
        thread = found[0]
    if found := _ADDRESS.search(on_device):
        address = found[1]
    return SanitizerFinding(
        kind=kind,
        message=one_line(record[0], 400),
        kernel=kernel,
        source=source,
        thread=thread,
        address=address,
        text=text,
    )
