"""Which tests are known from their source to spawn, so that `--cuda-isolate` leaves them to adoption."""

import pytest

from pytest_cudarepro._adapters.torch_spawn import spawns_adoptably

IMPORTS = """
import pty
import torch
import torch.multiprocessing as mp
from torch.multiprocessing import start_processes as start
"""


@pytest.mark.parametrize(
    "body, expected",
    [
        ("mp.spawn(work, nprocs=2)", True),
        ("torch.multiprocessing.spawn(work, (), 2, True)", True),
        ('start(work, join=True, start_method="spawn")', True),
        ("mp.spawn(work, (), 2, False)", False),
        ("mp.spawn(work, join=wanted)", False),
        ("start(work, start_method='fork')", False),
        ("mp.spawn(work, **options)", False),
        ("mp.spawn(*arguments)", False),
        ("mp.spawn(work); mp.spawn(work, join=False)", False),
        ("pty.spawn('ls')", False),
        ("helper().spawn(work)", False),
    ],
)
def test_which_source_spawns_adoptably(tmp_path, body, expected):
    file = tmp_path / "module.py"
    file.write_text(f"{IMPORTS}\nclass Test:\n    def test(self):\n        {body}\n")
    names = {}
    exec(compile(file.read_text(), file, "exec"), names)
    assert spawns_adoptably(names["Test"].test) is expected
