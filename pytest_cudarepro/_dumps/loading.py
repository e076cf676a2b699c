"""Opening a dump, which is a stranger's file.

A pickle that names no class runs no code. A few bytes of one can still ask for any amount of
memory, time or stack, so each file is opened in a process of its own, which has limits.
"""

from __future__ import annotations

import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import resource
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from pytest_cudarepro._dumps.rank_dump import RankDump, from_records
from pytest_cudarepro._logs.decoding import as_text, unpacked
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_MIB = 1 << 20
MOST_BYTES = 256 * _MIB
MOST_LEVELS = 16
"""torch's own have five."""
_LEAST_MEMORY, _MEMORY_FOR_A_BYTE, _MOST_MEMORY = 64 * _MIB, 32, 2048 * _MIB
_LEAST_SECONDS, _BYTES_IN_A_SECOND = 3, 2 * _MIB
_PICKLE = b"\x80"
_TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep, as no dump of torch's is"


def load(path: str) -> RankDump:
    """It raises `BadInput` with the rest of a sentence that begins with the file's name."""
    content = _content_of(path)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(content, sender), daemon=True)
    child.start()
    sender.close()
    try:
        answer: RankDump | str = receiver.recv()
    except EOFError:
        answer = "is damaged: reading it takes far more time or stack than a dump of its size does"
    finally:
        receiver.close()
        child.kill()
        child.join()
    if isinstance(answer, str):
        raise BadInput(answer)
    return answer


def _content_of(path: str) -> bytes:
    with open(path, "rb") as stream:
        is_too_large = os.fstat(stream.fileno()).st_size > MOST_BYTES
        content = bytearray()
        for block in () if is_too_large else unpacked(stream):
            content += block
            if is_too_large := len(content) > MOST_BYTES:
                break
    if is_too_large:
        raise BadInput(f"is a dump of more than {MOST_BYTES // _MIB} MiB, which is the limit")
    if not content:
        raise BadInput("is empty: its rank may have been ended while it wrote the dump")
    return bytes(content)


def _answer(content: bytes, sender: Connection) -> None:
    """Runs in the child. It sends the dump, or what is wrong with it."""
    _limit_this_process(len(content))
    answer: RankDump | str
    try:
        answer = from_records(_records_in(content))
    except BadInput as error:
        answer = str(error)
    except MemoryError:
        answer = "is damaged, or needs more memory than a dump of its size may have"
    except RecursionError:
        answer = _TOO_DEEP
    except Exception as error:  # a damaged pickle can raise nearly anything
        answer = f"is damaged, or is no dump of torch 2.4 or later ({one_line(str(error), 120)})"
    sender.send(answer)


def _limit_this_process(size: int) -> None:
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    allowance = min(_LEAST_MEMORY + _MEMORY_FOR_A_BYTE * size, _MOST_MEMORY)
    _lower(resource.RLIMIT_AS, pages * resource.getpagesize() + allowance)
    _lower(resource.RLIMIT_CPU, _LEAST_SECONDS + size // _BYTES_IN_A_SECOND)
    _lower(resource.RLIMIT_CORE, 0)
    faulthandler.disable()
    gc.disable()  # it would take most of the time, and find nothing to free


def _lower(limit: int, value: int) -> None:
    present, _ = resource.getrlimit(limit)
    if present != resource.RLIM_INFINITY:
        value = min(value, present)
    resource.setrlimit(limit, (value, value))


def _records_in(content: bytes) -> Any:
    if content.startswith(_PICKLE):
        records = _PlainUnpickler(io.BytesIO(content)).load()
    else:
        records = msgspec.json.decode("".join(as_text([content])))
    level = [records]
    for _ in range(MOST_LEVELS):
        level = gc.get_referents(*level)
    if level:
        raise BadInput(_TOO_DEEP)
    return records


class _PlainUnpickler(pickle.Unpickler):
    """It makes only dicts, lists, strings and the like, which is all that torch writes."""

    def find_class(self, module: str, name: str) -> NoReturn:
        named = one_line(f"{module}.{name}", 80)
        raise BadInput(f"names {named}, which was not loaded: a dump holds only plain data")
