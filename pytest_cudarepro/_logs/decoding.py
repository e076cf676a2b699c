"""From the bytes of a log to its text."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator

import webencodings

from pytest_cudarepro._util.errors import BadInput

BLOCK = 1 << 18
"""So many bytes are read at a time."""
_GZIP = b"\x1f\x8b"


def text_blocks(stream: io.BufferedReader) -> Iterator[str]:
    return as_text(unpacked(stream))


def unpacked(stream: io.BufferedReader) -> Iterator[bytes]:
    """The bytes in blocks, whether or not they are gzipped."""
    read = stream.read
    if stream.peek(len(_GZIP)).startswith(_GZIP):
        read = gzip.GzipFile(fileobj=stream).read
    try:
        yield from iter(lambda: read(BLOCK), b"")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"is a damaged gzip file ({error})") from None


def as_text(blocks: Iterable[bytes]) -> Iterator[str]:
    """The text in blocks, none of them empty. It is UTF-8 unless a byte-order mark says UTF-16."""
    decoded, _ = webencodings.iter_decode(blocks, "utf-8")
    for block in decoded:
        # A log that was truncated while open has runs of NUL, and so has UTF-16 without a mark.
        # Looking for one is ten times as quick as replacing none.
        text = block.replace("\0", "") if "\0" in block else block
        if text:
            yield text
