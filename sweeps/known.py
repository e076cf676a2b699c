"""Stepping around the bugs that the catalogue has."""

import os
from pathlib import Path

from hypothesis import event

from pytest_cudarepro._catalogue import source
from pytest_cudarepro._diagnosis.verdicts import is_fixed_here
from pytest_cudarepro._hardware import versions
from pytest_cudarepro.testing import Refusal

CATALOGUE = Path(__file__).parents[1] / "repros" / "pytorch"
RUNS_KNOWN_BUGS = os.environ.get("CUDAREPRO_SWEEP_KNOWN") == "1"


class KnownBugs:
    """Rules, each of which says whether a call would meet one bug of the catalogue."""

    def __init__(self):
        self._rules = []

    def rule(self, repro):
        """A decorator for the rule of `test_<repro>.py`. It lapses with the repro's `fixed_in`."""

        def add(meets):
            if not _is_fixed(CATALOGUE / f"test_{repro}.py"):
                self._rules.append((repro, meets))
            return meets

        return add

    def met_by(self, *call):
        """The bugs that this call would meet. It is refused, unless known bugs are to run."""
        met = [repro for repro, meets in self._rules if meets(*call)]
        if met and not RUNS_KNOWN_BUGS:
            raise Refusal(f"the catalogue has its bug, in test_{met[0]}.py")
        return met


def name_in_events(repros):
    """Under `--sweep-all`, a group then tells which known bugs its examples have met."""
    for repro in repros:
        event(f"known: {repro}")


def _is_fixed(path):
    bugs = [plan.bug for plan in source.read_file(path).tests.values() if plan.bug]
    return all(is_fixed_here(bug, versions.of_distribution) for bug in bugs)


def is_stepped_around(repro):
    return not RUNS_KNOWN_BUGS and not _is_fixed(CATALOGUE / f"test_{repro}.py")
