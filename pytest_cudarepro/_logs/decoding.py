"""From the bytes of a log to its text."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Iterator

import webencodings

from pytest_cudarepro._util.errors import BadInput

BLOCK = 1 << 18
"""So many bytes are read at a time."""
_GZIP = b"\x1f\x8b"


def text_blocks(stream: io.BufferedReader) -> Iterator[str]:
    """The text in blocks, none of them empty. It is UTF-8 unless a byte-order mark says UTF-16."""
    read = stream.read
    if stream.peek(len(_GZIP)).startswith(_GZIP):
        read = gzip.GzipFile(fileobj=stream).read
    try:
        blocks, _ = webencodings.iter_decode(iter(lambda: read(BLOCK), b""), "utf-8")
        for block in blocks:
            # A log that was truncated while open has runs of NUL, and so has UTF-16 without a mark.
            text = block.replace("\0", "")
            if text:
                yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"is a damaged gzip file ({error})") from None
