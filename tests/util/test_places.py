from pathlib import Path

import pytest

from pytest_cudarepro._util.places import location

TEST, HELPER = "/project/test_it.py", "/project/model.py"
SITE = "/venv/lib/python3.11/site-packages"
TORCH, LIBRARY = f"{SITE}/torch/nn/linear.py", f"{SITE}/deepspeed/engine.py"


@pytest.mark.parametrize(
    ("innermost_first", "expected"),
    [
        ([TORCH, HELPER, TEST], "model.py:1"),
        ([TEST, HELPER, TEST], "test_it.py:0"),
        ([TORCH, LIBRARY, TEST], "test_it.py:2"),
        ([TORCH, LIBRARY, f"{SITE}/accelerate/launch.py"], "engine.py:1"),
        ([LIBRARY, f"{SITE}/pytest_cudarepro/repros/deepspeed/test_1.py"], "test_1.py:1"),
        ([TORCH, "<string>", f"{SITE}/_pytest/python.py"], None),
    ],
)
def test_the_innermost_line_of_the_project(innermost_first, expected):
    frames = [(file, line) for line, file in enumerate(innermost_first)]
    assert location(frames, Path(TEST)) == expected


def test_an_installed_test_is_the_projects():
    test = f"{SITE}/deepspeed/test_engine.py"
    assert location([(LIBRARY, 1), (test, 2)], Path(test)) == "test_engine.py:2"
