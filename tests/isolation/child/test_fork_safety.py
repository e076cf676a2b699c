import os

import pytest

from pytest_cudarepro._isolation.child.fork_safety import noting_variables
from pytest_cudarepro._isolation.protocol.messages import EVERY_VARIABLE


@pytest.mark.parametrize(
    "file, may_have_used_any",
    [
        ("/project/settings.py", True),
        ("/venv/site-packages/library/utils.py", True),
        ("/venv/site-packages/torch/utils.py", False),
        ("/venv/site-packages/tqdm/utils.py", False),
    ],
)
def test_who_goes_through_all_variables(file, may_have_used_any):
    with noting_variables() as names:
        eval(compile("list(os.environ.items())", file, "eval"), {"os": os})
    assert (EVERY_VARIABLE in names) is may_have_used_any
