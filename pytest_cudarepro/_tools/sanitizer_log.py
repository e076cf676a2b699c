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
_MOST_LINES, _MOST_WITH_PYTHON_FRAMES = 40, 80
"""Of one record. Python's frames come last, after dozens of torch's own."""


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    kernel: str | None = None
    source: str | None = None
    thread: str | None = None
    address: str | None = None
    text: str = ""
    count: int = 1

    def launch_in(self, file: Path) -> str | None:
        """The innermost line of this file on the way to the launch. The log gives no folders."""
        frames = _PYTHON_FRAME.findall(self.text)
        return next((f"{name}:{line}" for name, line in frames if name == file.name), None)

    def __str__(self) -> str:
        return (
            self.message
            + (f" in {self.kernel}" if self.kernel and self.kernel not in self.message else "")
            + (f" at {self.source}" if self.source and self.source not in self.message else "")
            + (f" by {self.thread}" if self.thread else "")
            + (f", address {self.address}" if self.address else "")
            + (f" ({self.count} times)" if self.count > 1 else "")
        )


@dataclass(frozen=True)
class SanitizerLog:
    findings: tuple[Finding, ...] = ()
    unchecked: str | None = None
    """Why the lack of findings proves nothing."""

    @property
    def refused_the_device(self) -> bool:
        return bool(_DEVICE_REFUSED.search(self.unchecked or ""))


def read(path: Path) -> SanitizerLog:
    try:
        with path.open(errors="replace") as lines:
            return parse(lines)
    except OSError as error:
        return SanitizerLog(unchecked=f"its log cannot be read ({error.strerror})")


def parse(lines: Iterable[str]) -> SanitizerLog:
    findings: dict[object, Finding] = {}
    counts, refusals, unknown = [], Counter[str](), None
    for record in _records(lines):
        if summary := _SUMMARY.match(record[0]):
            counts.append(int((summary[1] or summary[2]).replace(",", "")))
        elif finding := _finding(record):
            key = (
                finding.kind,
                re.sub(r"0x\w+", "", finding.message),
                finding.kernel,
                finding.source,
            )
            if first := findings.get(key):
                findings[key] = replace(first, count=first.count + 1)
            elif len(findings) < _MAX_FINDINGS:
                findings[key] = finding
        elif _NOT_CHECKED.search(record[0]):
            refusals[one_line(record[0])] += 1
        elif record[0] != "COMPUTE-SANITIZER":
            unknown = unknown or record
    # The tool counts each of its refusals as an error.
    undescribed = sum(counts) - refusals.total()
    if undescribed > 0 and not findings:  # a sort of finding that is newer than this code
        record = unknown or [f"{undescribed} errors that the log does not describe"]
        findings["other"] = Finding("other", one_line(record[0]), text="\n".join(record))
    unchecked = f"it says: {'; '.join(list(refusals)[:3])}" if refusals else None
    if not counts:
        unchecked = unchecked or "its log has no summary line"
    return SanitizerLog(tuple(findings.values()), unchecked)


def _records(lines: Iterable[str]) -> Iterator[list[str]]:
    """A record is a line, with the indented lines that follow it."""
    record: list[str] = []
    for line in lines:
        if not line.startswith(_PREFIX):
            continue
        body = line[len(_PREFIX) : 4096].rstrip()
        if not body.startswith("  ") and record:
            yield record
            record = []
        room = _MOST_WITH_PYTHON_FRAMES if _PYTHON_FRAME.search(body) else _MOST_LINES
        if body and len(record) < room:
            record.append(body.strip())
    if record:
        yield record


def _finding(record: list[str]) -> Finding | None:
    kind = next((kind for start, kind in _KINDS.items() if re.match(start, record[0], re.I)), None)
    if kind is None:
        return None
    text = "\n".join(record)
    on_device = text.partition("Saved host backtrace")[0]
    kernel = source = None
    if place := _KERNEL.search(on_device):
        kernel, source = place.groups()
    elif place := _OLD_KERNEL.search(on_device):
        source, kernel = place.groups()
    thread, address = _THREAD.search(on_device), _ADDRESS.search(on_device)
    return Finding(
        "misaligned-access" if "is misaligned" in on_device else kind,
        one_line(record[0], 400),
        kernel,
        source,
        thread[0] if thread else None,
        address[1] if address else None,
        text,
    )
