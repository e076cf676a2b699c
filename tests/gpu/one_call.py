"""The pytest plugin with which run.py orders the tests, stops in time and keeps the failures."""

import json
import os
import time
from collections import defaultdict
from pathlib import Path

import pytest
from results import Failures

SETTINGS = json.loads(os.environ["ONE_CALL"])
OUTCOMES = SETTINGS["outcomes"]
"""Of the tests that are on record."""
RUN_AGAIN = ("failed", "error", "skipped")
COLLECTING = "collecting "


def urgency(items):
    """The plugin's own tests, NCCL's bugs, the bugs of any GPU, and then the costly ones."""
    marks = [mark for item in items for mark in item.iter_markers()]
    names = {mark.name for mark in marks}
    is_costly = "sanitize" in names or any("memory" in mark.kwargs for mark in marks)
    return "repro" in names, "nccl" not in names, "gpu" not in names, is_costly


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    by_file = defaultdict(list)
    for item in items:
        by_file[item.path].append(item)
    in_order = (item for file in sorted(by_file.values(), key=urgency) for item in file)
    left = (each for each in in_order if OUTCOMES.get(each.nodeid) in (None, *RUN_AGAIN))
    # What has never run comes first, so that slow failures cannot use up every call.
    items[:] = sorted(left, key=lambda item: item.nodeid in OUTCOMES)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    yield
    if nextitem and time.time() > SETTINGS["last_start"]:
        item.session.shouldstop = "this call's time is up"
    return True


def pytest_sessionstart(session):
    plugins = session.config.pluginmanager
    if not (hasattr(session.config, "workerinput") or plugins.has_plugin("cudarepro-rank")):
        plugins.register(FailureKeeper())


class FailureKeeper:
    """It writes at once, as pytest may be killed before it prints its own reports."""

    def __init__(self):
        self._failures = Failures(Path(SETTINGS["failures"]))
        self._texts = defaultdict(str)
        for name in self._failures.read():
            if name.startswith(COLLECTING):  # xdist tells only of the files that fail again
                self._failures.set(name, "")

    def pytest_collectreport(self, report):
        if report.failed:
            self._failures.set(COLLECTING + report.nodeid, report.longreprtext)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            sections = (f"--- {title}\n{text}" for title, text in report.sections)
            self._texts[report.nodeid] += "\n".join([report.longreprtext, *sections, ""])
        # A test that is skipped, as after a failed probe, keeps its last report.
        is_skipped = report.skipped and not hasattr(report, "wasxfail")
        if report.failed or (report.when == "call" and not is_skipped):
            self._failures.set(report.nodeid, self._texts[report.nodeid])
