"""What a frame in a log shows. A log comes from another machine, so only a path's form can tell."""

from __future__ import annotations

import re

_NOT_OWN = re.compile(
    r"[/\\](?:site|dist)-?packages[/\\]|(?:^|[/\\])lib(?:64)?[/\\]python\d|\\Lib\\"
    r"|^<|^python/ray/|\.pyx$|\.pxi$|/bin/[\w-]+$|torchinductor_|/pytest_cudarepro/_"
    r"|(?:^|/)torch/(?:_\w+|random|amp|autograd|cuda|distributed|fx|multiprocessing"
    r"|nn|optim|utils|functional|serialization)[/.]"
)
_COLLECTIVE = re.compile(
    r"_?(?:all_|reduce|broadcast|barrier|gather|scatter|i?send|i?recv|monitored_)"
)


def is_own(file: str) -> bool:
    return not _NOT_OWN.search(file)


def is_a_collective(file: str, function: str) -> bool:
    return file.endswith("distributed_c10d.py") and bool(_COLLECTIVE.match(function))


def as_place(file: str, line: object) -> str:
    """Such as `train.py:14`."""
    file_name = re.split(r"[/\\]", file)[-1]
    return f"{file_name}:{line}"
