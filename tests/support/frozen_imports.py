"""Loaded into the pytest runs that the tests start, to spare each of them half a second.

That is the time in which the garbage collector would search torch's own objects, on import and
at exit. It still collects what the tests make, and a rank is left as it is.
"""

import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    if session.config.pluginmanager.has_plugin("cudarepro-rank"):
        return (yield)
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
