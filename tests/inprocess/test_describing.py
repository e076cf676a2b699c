import _thread
import itertools
import json
import sys
import traceback

import pytest
import torch

from pytest_cudarepro._inprocess import describing
from pytest_cudarepro._util import places


def freed():
    tensor = torch.ones(2, 3)
    tensor.untyped_storage().resize_(0)
    return tensor


ARGUMENTS = {
    "plain": lambda: [None, True, False, 0, 1, 1.0, -2.5e-9, float("nan"), 'a "b"', (1, [2])],
    "constants": lambda: [torch.half, torch.strided, torch.device("cpu"), 1j, [0] * 300],
    "alike": lambda: [
        torch.ones(2, 3),
        freed(),
        torch.ones(3, 2).T,
        torch.ones(2, 3, dtype=torch.int32),
        torch.ones(2, 3, device="meta"),
        torch.ones(2, 3).to_sparse(),
        torch.nn.Parameter(torch.ones(2, 3)),
    ],
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_cached_json_is_that_of_the_description(name):
    given = ARGUMENTS[name]()
    expected = json.dumps(describing.argument(given), separators=(",", ":"))
    assert [describing.as_json(given), describing.as_json(given)] == [expected, expected]


def test_shapes_that_never_repeat_take_bounded_memory():
    for size in range(5000):
        describing.as_json(torch.empty(size, 0))
    assert len(describing._known_layouts) < 5000


FILES = ["/project/model.py", "/env/site-packages/library/a.py", "/env/site-packages/torch/b.py"]


@pytest.mark.parametrize("outer, inner", list(itertools.product(FILES, repeat=2)))
def test_the_users_line_is_that_of_the_general_rule(outer, inner):
    # In a bare thread, so that no frame of this file lies beneath those two.
    namespace = {"look": look_at_the_caller}
    exec(compile("\n\ndef inner(): return look()", inner, "exec"), namespace)
    exec(compile("def outer(): found.append(inner()); done.release()", outer, "exec"), namespace)
    namespace.update(found=[], done=_thread.allocate_lock())
    namespace["done"].acquire()
    _thread.start_new_thread(namespace["outer"], ())
    assert namespace["done"].acquire(timeout=60)
    [(fast, general)] = namespace["found"]
    assert fast == general


def look_at_the_caller():
    caller = sys._getframe(1)
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(caller)]
    return describing.users_line(caller), places.location(lines)
