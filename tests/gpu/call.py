"""One call of run.py: the probe of `--share-gpus`, and then as many tests as there is time for."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from results import Results
from wheels import ROOT

from pytest_cudarepro._hardware.machine import Machine
from pytest_cudarepro._plan.names import STAND_IN_VARIABLE

PROBE = "tests/gpu/test_on_a_gpu.py::test_an_nccl_group[2]"
PROBE_SECONDS = 25
PROBE_SECONDS_WITH_START_UP = 90
LAST_TEST_SECONDS = 90
"""What a test that is running when the time is up may still take."""
SECONDS_TO_WRITE_THE_RECORD = 20
DEFAULT_VARIABLES = {
    "NCCL_DEBUG": "WARN",
    # Offline, each TCPStore of an older torch waits ten seconds for a name server.
    "RES_OPTIONS": "timeout:1 attempts:1",
}


class Call:
    def __init__(self, folder: Path, scratch: Path, last_start: float) -> None:
        self._machine = Machine(os.environ)
        self._results = Results(folder, self._machine)
        self._new_record = scratch / "record.json"
        self._last_start = last_start
        self._end = last_start + LAST_TEST_SECONDS
        self._is_rehearsal = STAND_IN_VARIABLE in os.environ or self._machine.simulation

    def run(self, arguments: list[str]) -> str | None:
        """What went wrong, if anything did."""
        options = [
            f"-n{min(max(len(os.sched_getaffinity(0)) // 4, 2), 8)}",
            "--maxschedchunk=1",  # or xdist would hand out the first tests in large batches
            "--continue-on-collection-errors",
            *("-ocudarepro_timeout=80", "-ocudarepro_shrink_timeout=5", "-ra", "--durations=20"),
            *["--share-gpus"] * self._can_share(),
            *[f"--repro-record={self._new_record}"] * (not self._is_rehearsal),
        ]
        status = self._pytest([*options, *arguments], self._end, self._results.outcomes())
        if self._is_rehearsal:
            self._say("these GPUs are not real, so no record is written")
        elif self._new_record.exists():
            self._say(self._results.add(self._new_record))
        if failed := self._results.failures.read():
            heading = f"these tests failed, as {self._results.failures.path.name} shows:"
            return "\n  ".join([heading, *failed])
        has_nothing_left = status == pytest.ExitCode.NO_TESTS_COLLECTED and self._results.outcomes()
        if status and not has_nothing_left and time.time() < self._last_start:
            return f"pytest ended with the status {status}; its output says why"
        return None

    def _can_share(self) -> bool:
        if not self._machine.visible:
            return False
        probe = [PROBE, "--gpus=1", "--share-gpus", "--strict-hardware", "-q"]
        end = min(time.time() + PROBE_SECONDS_WITH_START_UP, self._end)
        if self._pytest([*probe, f"-ocudarepro_timeout={PROBE_SECONDS}"], end, {}) == 0:
            return True
        self._say("two NCCL ranks could not share a GPU, so this call goes on without --share-gpus")
        return False

    def _pytest(self, arguments: list[str], end: float, outcomes: dict[str, str]) -> int:
        settings = {
            "outcomes": outcomes,
            "last_start": self._last_start,
            "failures": str(self._results.failures.path),
        }
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "pytest", "-pone_call", "-pno:cacheprovider", *arguments],
            cwd=ROOT,
            env={**DEFAULT_VARIABLES, **os.environ, "ONE_CALL": json.dumps(settings)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # A background job ignores SIGINT, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        copying = threading.Thread(target=self._copy_output, args=[process], daemon=True)
        copying.start()
        try:
            process.wait(end - time.time())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # the record still gets the tests that have finished
        except KeyboardInterrupt:
            pass  # the terminal has told pytest too
        try:
            process.wait(SECONDS_TO_WRITE_THE_RECORD)
        except subprocess.TimeoutExpired:
            process.kill()
        copying.join(2)
        return process.wait()

    def _copy_output(self, process: subprocess.Popen[str]) -> None:
        for line in process.stdout:
            self._say(line.rstrip("\n"))

    def _say(self, line: str) -> None:
        print(line, flush=True)
        with self._results.log.open("a", encoding="utf-8") as log:
            print(line, file=log)
