"""Reading a capture and its logs, also while its job still runs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from pytest_cudarepro._capture import folder, report
from pytest_cudarepro._capture.analysis import QUIET_SECONDS, CaptureAnalysis, analyse
from pytest_cudarepro._capture.sanitized import with_findings
from pytest_cudarepro._capture.world import check_that_it_is_one_job
from pytest_cudarepro._explain.triage import Triage
from pytest_cudarepro._logs.files import LogFiles, read_logs, report_left_out


def examine_capture(
    paths: Sequence[Path], logs: Sequence[str], catalogue: Path | None
) -> tuple[CaptureAnalysis, Triage]:
    """What is known of it, and its report. `logs` are read beside the job's own output."""
    capture = folder.read(paths)
    check_that_it_is_one_job(capture)
    errors = LogFiles().read([str(path) for host in capture.hosts for path in host.logs])
    errors.merge(read_logs(logs))
    unread = [f"{dump} is a dump, and a capture has the calls itself" for dump in errors.dumps]
    report_left_out(unread, is_anything_left=True)
    analysis, sanitizers = with_findings(analyse(capture, errors))
    triage = report.triage(analysis, errors, catalogue)
    triage.sanitizers = sanitizers
    return analysis, triage


def await_a_sign_of_life(paths: Sequence[Path]) -> None:
    """Watch a running job until it goes on, or has been quiet for long enough to say so."""
    deadline = time.monotonic() + QUIET_SECONDS + 2
    # What a host last saved may be from a pause that has ended since.
    stale = {(host.folder, host.state.at) for host in folder.read_hosts(paths).hosts}
    quiet_before = 0.0
    while time.monotonic() < deadline:
        capture = folder.read_hosts(paths)
        if any(host.is_live and (host.folder, host.state.at) in stale for host in capture.hosts):
            time.sleep(0.1)
            continue
        quiet = capture.quiet_seconds
        has_no_group_yet = quiet == 0
        has_gone_on = quiet < quiet_before
        if not capture.is_live or has_no_group_yet or has_gone_on or quiet >= QUIET_SECONDS:
            return
        quiet_before = quiet
        time.sleep(0.2)
