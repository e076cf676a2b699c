from itertools import chain

import pytest
from logs import ILLEGAL, PEER, read, timeouts, traceback

TORCH = "/v/lib/python3.11/site-packages/torch/"
OWN, DEEPER = ("/app/fit.py", 24, "main"), ("C:\\app\\model.py", 8, "forward")
OTHERS = [
    (f"{TORCH}nn/functional.py", 9, "linear"),
    ("/usr/lib/python3.11/contextlib.py", 9, "inner"),
    ("<frozen runpy>", 9, "run"),
    ("/src/pytorch/torch/autograd/graph.py", 9, "run"),
    ("/tmp/torchinductor_a/b/c.py", 9, "call"),
]


def interleaved(*texts):
    return "\n".join(chain(*zip(*map(str.splitlines, texts), strict=True)))


CASES = {
    "the last own frame": (traceback(ILLEGAL, OWN, OTHERS[0], DEEPER, *OTHERS), "model.py:8"),
    "no own frame": (traceback(ILLEGAL, *OTHERS), None),
    "line by line": (
        interleaved(traceback(ILLEGAL, OWN, prefix="[rank1]: "), traceback(PEER, DEEPER, prefix="[rank0]: ")), "fit.py:24",
    ),
    "within a line": (
        interleaved(traceback(PEER, DEEPER, prefix="[rank0]: "), traceback(ILLEGAL, OWN, prefix="[rank1]: ")).replace("\n[rank1]", "[rank1]"),
        "fit.py:24",
    ),
    "actors": (
        interleaved(traceback(ILLEGAL, OWN, prefix="(A pid=1) "), traceback(PEER, DEEPER, prefix="(A pid=2) ")), "fit.py:24",
    ),
    "no prefixes, other lines": (interleaved(traceback(ILLEGAL, OWN), traceback(PEER, DEEPER)), None),
    "no prefixes, the same line": (interleaved(traceback(ILLEGAL, OWN), traceback(ILLEGAL, OWN)), "fit.py:24"),
    "not an earlier traceback's": (traceback("KeyError: 1", OWN) + "step\n" * 30 + ILLEGAL, None),
    "not an echo's": (traceback(PEER, OWN, prefix="[rank0]: ") + f"[rank1]: {ILLEGAL}", None),
    "after a kernel's own words": (
        "a.cu:9: f: block: [0,0,0], thread: [1,0,0] Assertion `i < n` failed.\n"
        + traceback("RuntimeError: CUDA error: device-side assert triggered", OWN, prefix="[rank1]: "),
        "fit.py:24",
    ),
    "a crash": (
        'Fatal Python error: Segmentation fault\n\nThread 0x01 (most recent call first):\n  File "/app/log.py", line 1 in run\n\n'
        f'Current thread 0x02 (most recent call first):\n  File "{OTHERS[0][0]}", line 9 in linear\n'
        '  File "/app/model.py", line 8 in forward\n  File "/app/fit.py", line 24 in main\n',
        "model.py:8",
    ),
    "a notebook": (f"Cell In[3], line 5\n----> 5 run()\nFile ~/app/fit.py:24, in run(x)\n---> 24 y = f(x)\n{ILLEGAL}", "fit.py:24"),
    "not the launcher's": (traceback("ProcessExitedException: process 1 terminated with signal SIGKILL", OWN), None),
    "the absent rank has no line": (
        timeouts(2) + traceback("RuntimeError: Timed out waiting 9ms for recv", OWN, prefix="[rank0]: "), None,
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_where(case):
    log, where = CASES[case]
    assert read(log).location == where


def test_the_call():
    c10d = f"{TORCH}distributed/distributed_c10d.py"
    log = traceback(ILLEGAL, OWN, (c10d, 1, "all_gather_object"), (c10d, 2, "all_gather"))
    assert read(log).called == "all_gather_object"
