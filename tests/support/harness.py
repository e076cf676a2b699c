"""Real pytest runs in a scratch project, each checked for processes that it left behind."""

import io
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_cudarepro import cli
from pytest_cudarepro._hardware.versions import holds, of_torch_build

ROOT = Path(__file__).parents[2]
STAND_INS = ROOT / "tests" / "stand_ins"
OTHER_PLUGINS = ("asyncio", "pytest_cov", "randomly", "rerunfailures", "timeout")
PRELUDE = """\
import ctypes, os, signal, subprocess, sys, time
from pathlib import Path
import pytest
"""
TORCH = "import torch\nimport torch.distributed as dist\n"
TWO_HASH_SEEDS = {"PYTHONHASHSEED": None}
"""As users run. It costs a second template, so other runs fix the seed."""


def source(text, name="test_it.py", prelude=None, **other_files):
    """Gives a test this module's results as `run`. All sources of a file share one pytest run."""
    return pytest.mark.source(text, name, prelude, tuple(other_files.items()))


def thorough(*values, **options):
    """A case of a test that only `tox -e thorough` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


def marked_line(case, *paths):
    """The line whose comment names the case, as `job.py:14`."""
    for path in paths:
        for number, text in enumerate(path.read_text().splitlines(), 1):
            if case in text.partition("  # ")[2].split(", "):
                return f"{path.name}:{number}"
    raise LookupError(case)


def torch_is(specifier):
    return holds(of_torch_build()["__version__"], specifier)


def beside(module):
    return pytest.mark.skipif(not find_spec(module), reason=f"needs {module}")


def give_children_default_signals():
    """`nohup` and background jobs ignore some. Children inherit that, but not a handler."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


@dataclass
class Outcome:
    outcome: str = "passed"
    text: str = ""
    output: str = ""
    seconds: float = 0
    properties: dict = field(default_factory=dict)
    phases: list = field(default_factory=list)

    def __getattr__(self, name):
        if name not in ("kind", "rank", "verdict", "boundary", "example", "failures"):
            raise AttributeError(name)
        return self.properties.get(f"cudarepro_{name}")

    def add(self, report):
        outcome = report["outcome"]
        if report["xfail"] is not None:
            outcome = "xfailed" if outcome == "skipped" else "xpassed"
        elif outcome == "failed" and report["when"] != "call":
            outcome = "error"
        if self.outcome in ("passed", "rerun"):
            self.outcome = outcome
        self.text += report["text"] + (report["xfail"] or "")
        self.output = "\n".join(map("\n".join, report["sections"])) or self.output
        self.seconds += report["seconds"]
        self.properties = report["properties"]
        self.phases.append((report["when"], report["outcome"]))


@dataclass
class Run:
    status: int
    output: str
    reports: list
    folder: Path

    @cached_property
    def tests(self):
        tests = {}
        for report in self.reports:
            if not report["is_subtest"]:
                tests.setdefault(report["nodeid"].partition("::")[2], Outcome()).add(report)
        return tests

    def part(self, folder):
        """The run as if it had held only the tests in this folder."""
        assert self.status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), self.output
        reports = [each for each in self.reports if each["nodeid"].startswith(f"{folder}/")]
        status = int(any(each["outcome"] == "failed" for each in reports))
        return Run(status, self.output, reports, self.folder)

    def lines(self, name):
        return (self.folder / name).read_text().splitlines()

    def __getitem__(self, name):
        assert name in self.tests, self.output
        return self.tests[name]

    def __repr__(self):
        return self.output

    @property
    def outcomes(self):
        return {name: test.outcome for name, test in self.tests.items()}

    def assert_all_passed(self, count=None):
        assert self.status == 0, self.output
        assert set(self.outcomes.values()) == {"passed"}, self.output
        assert count in (None, len(self.tests)), self.output


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.locks = folder / "locks"
        self._outcomes = folder / "outcomes.jsonl"
        self._token = uuid.uuid4().hex
        self._runs = 0
        (folder / "pytest.ini").write_text("[pytest]\n")

    def write(self, source, name="test_it.py", prelude=None):
        if prelude is None:  # importing torch takes seconds
            prelude = PRELUDE + (TORCH if re.search(r"\b(torch|dist)\.", source) else "\n\n")
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((prelude if name.endswith(".py") else "") + textwrap.dedent(source))
        return self

    def lines(self, name):
        return (self.folder / name).read_text().splitlines()

    def environ(self, **variables):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name == "PYTEST_PLUGINS" or not name.startswith(("PYTEST_", "COV", "HYPOTHESIS"))
        }
        paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
        environ = {
            **inherited,
            "CI": None,
            "COLUMNS": "200",
            "CUDAREPRO_LOCK_DIR": self.locks,
            "GITHUB_ACTIONS": None,
            "GITHUB_STEP_SUMMARY": None,
            "OUTCOMES_FILE": self._outcomes,
            "PYTHONDONTWRITEBYTECODE": None,
            "PYTHONHASHSEED": 0,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "STARTED_BY": self._token,
            "TOX_ENV_DIR": None,  # or all runs would share one cache of failures
            "TOX_ENV_NAME": None,
            "__TOX_ENVIRONMENT_VARIABLE_ORIGINAL_CI": None,
            **variables,
        }
        return {name: str(value) for name, value in environ.items() if value is not None}

    def command(self, *args, plugins=()):
        self._runs += 1
        return [
            *(sys.executable, "-m", "pytest", "-p", "outcomes_plugin", "-p", "frozen_imports"),
            *(f"-pno:{name}" for name in OTHER_PLUGINS if name not in plugins),
            f"--basetemp={self.folder / f'.temp{self._runs}'}",
            *map(str, args),
        ]

    def start(self, *args, plugins=(), env=None, **options):
        self._outcomes.write_text("")
        return subprocess.Popen(
            self.command(*args, plugins=plugins),
            cwd=self.folder,
            env=self.environ(**(env or {})),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )

    def finish(self, process, seconds=600):
        try:
            output = process.communicate(timeout=seconds)[0].decode(errors="replace")
        except BaseException:
            self.end_processes()
            raise
        self.assert_no_process_left()
        reports = list(map(json.loads, self._outcomes.read_text().splitlines()))
        return Run(process.returncode, output, reports, self.folder)

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def cli(self, *args, env=None, stdin=b""):
        """The `cudarepro` command, called in this process unless it runs pytest."""
        options = "-pno:randomly"
        if args[0] == "bisect":  # it starts pytest dozens of times
            options = " ".join(["-pfrozen_imports", *(f"-pno:{name}" for name in OTHER_PLUGINS)])
        environ = self.environ(**{"PYTEST_ADDOPTS": options, **(env or {})})
        call = list(map(str, args)), self.folder, environ, stdin
        if args[0] != "export" and "--capture" not in args:
            return _call_cli(*call)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "pytest"])
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_call_cli, *call).result()

    def cli_in_a_process(self, *args, env=None, check=True):
        command = [sys.executable, "-m", "pytest_cudarepro", *args]
        options = {"cwd": self.folder, "env": self.environ(**(env or {})), "text": True}
        return subprocess.run(command, capture_output=True, check=check, **options)

    def processes(self):
        """Every live process that descends from this project's runs."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"STARTED_BY={self._token}".encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def assert_no_process_left(self):
        try:
            wait_until(lambda: not self.processes(), 5)
        except AssertionError:
            pytest.fail(f"processes were left behind: {self.end_processes()}")

    def end_processes(self):
        left = self.processes()
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return left


def _call_cli(args, folder, environ, stdin):
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.chdir(folder)
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        for name in os.environ.keys() - environ.keys():
            patch.delenv(name)
        for name, value in environ.items():
            patch.setenv(name, value)
        try:
            status = cli.main(args)
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(args, status, stdout.getvalue(), stderr.getvalue())
