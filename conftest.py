"""Lets a bare checkout run its tests and repros, with the package not installed."""

import argparse
import os
import sys
from pathlib import Path

if "pytest_cudarepro.plugin" not in sys.modules:
    pytest_plugins = ["pytest_cudarepro.plugin"]
    # For the pytest runs that the tests start.
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["PYTEST_PLUGINS"] = "pytest_cudarepro.plugin"

    def pytest_addoption(parser):
        """Loaded this late, the plugin cannot offer the short forms itself."""
        from pytest_cudarepro._plan import options

        for short in options.SHORT_OPTIONS:
            parser.addoption(short, **{**options.attributes(short), "help": argparse.SUPPRESS})
