"""Loaded into the pytest runs that the tests start, to write down every report."""

import json
import os

import pytest


class Writer:
    def pytest_runtest_logreport(self, report):
        entry = {
            "nodeid": report.nodeid,
            "when": report.when,
            "outcome": report.outcome,
            "xfail": getattr(report, "wasxfail", None),
            "text": report.longreprtext,
            "sections": report.sections,
            "properties": dict(report.user_properties),
            "seconds": report.duration,
            "is_subtest": hasattr(report, "context"),
        }
        with open(os.environ["OUTCOMES_FILE"], "a") as file:
            file.write(json.dumps(entry, default=repr) + "\n")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    in_rank = config.pluginmanager.has_plugin("cudarepro-rank")
    if not in_rank and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Writer())
