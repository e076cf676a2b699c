"""Reading a capture and its logs, also while its job still runs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture import report as capture_report
from pytest_cudarepro._capture.analysis import (
    QUIET_SECONDS,
    CaptureAnalysis,
    analyse,
    quiet_seconds,
)
from pytest_cudarepro._logs.files import LogFiles, read_logs
from pytest_cudarepro._logs.look_alikes import look_alikes_of


def examine_capture(
    paths: Sequence[Path], logs: Sequence[str], catalogue: Path | None
) -> tuple[CaptureAnalysis, dict[str, Any]]:
    """What is known of it, and its report as JSON."""
    capture = folder.read(paths)
    own = [str(path) for host in capture.hosts for path in host.logs]
    errors = LogFiles().read(own)
    errors.merge(read_logs(logs))
    analysis = analyse(capture, errors)
    document = capture_report.to_json(analysis, errors)
    found = capture_report.as_triage(analysis, errors)
    document["look_alikes"] = look_alikes_of(catalogue, found, errors) if found else []
    return analysis, document


def await_a_sign_of_life(paths: Sequence[Path]) -> None:
    """A running job is watched until it goes on, or has been quiet for long enough to hang."""
    before, deadline = -1.0, time.monotonic() + QUIET_SECONDS + 2
    # What a host last saved may be from a pause that has ended since.
    stale = {(host.folder, host.state.at) for host in folder.read_hosts(paths).hosts}
    while time.monotonic() < deadline:
        capture = folder.read_hosts(paths)
        if any(host.is_live and (host.folder, host.state.at) in stale for host in capture.hosts):
            time.sleep(0.1)
            continue
        quiet = quiet_seconds(capture)
        if not (any(host.is_live for host in capture.hosts) and before <= quiet < QUIET_SECONDS):
            return
        if quiet == 0:  # it has no group yet
            return
        before = quiet
        time.sleep(0.2)
