"""Streaming a log of any size and encoding, to find the few lines that are worth reading.

A training log repeats a few shapes of line with other numbers in them. So each block is reduced to
the set of its lines without digits, and only the shapes not yet known to be dull are searched.
"""

from __future__ import annotations

import codecs
import gzip
import io
import string
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from pytest_cudarepro._diagnosis.signatures import MAX_LINE
from pytest_cudarepro._errors import BadInput

_BLOCK = 1 << 18
_OVERLAP = 512
_MAX_DULL_BYTES = 16 << 20
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_DIGITS = string.digits.encode()
_NEVER_IN_TEXT = bytes(set(range(32)).difference(b"\a\b\t\n\f\r\x1b"))

Visit = Callable[[int, str, str], bool]
"""Gets a line's number, the line and the line before. False if no line of its shape matters."""


class Keywords(NamedTuple):
    """In lower case. A line without one is not worth a visit."""

    of_lines: Sequence[bytes]
    of_overlong_lines: Sequence[bytes]
    """Rarer ones: the pieces of such a line never repeat, so each hit costs a visit."""


class Log:
    def __init__(self, stream: io.BufferedReader) -> None:
        self._blocks = _text_blocks(stream)
        self._first = next(self._blocks, b"")
        self._dull: set[bytes] = set()
        self._dull_bytes = 0
        self.head = _decode(self._first)
        """The start of the log."""

    def scan(self, keywords: Keywords, visit: Visit) -> None:
        number, before, rest = 1, b"", b""
        for block in chain([self._first], self._blocks, [b"\n"]):
            text, newline, rest = (rest + block).rpartition(b"\n")
            if newline:
                number += self._scan_lines(text, number, before, keywords, visit)
                before = text.rpartition(b"\n")[2]
            if len(rest) > _BLOCK:
                _scan_overlong(rest, number, keywords.of_overlong_lines, visit)
                rest = rest[-_OVERLAP:]

    def _scan_lines(
        self, text: bytes, first: int, before: bytes, keywords: Keywords, visit: Visit
    ) -> int:
        shapes = text.translate(_LOWER, _DIGITS).split(b"\n")
        fresh = set(shapes).difference(self._dull)
        wanted = _containing(keywords.of_lines, fresh)
        self._remember(fresh - wanted)
        lines = text.split(b"\n") if wanted else []
        for index, line in enumerate(lines):
            if shapes[index] in wanted and len(line) > MAX_LINE:
                _scan_overlong(line, first + index, keywords.of_overlong_lines, visit)
            elif shapes[index] in wanted:
                previous = lines[index - 1] if index else before
                if not visit(first + index, _decode(line), _decode(previous[-MAX_LINE:])):
                    wanted.remove(shapes[index])
                    self._remember({shapes[index]})
        return len(shapes)

    def _remember(self, shapes: set[bytes]) -> None:
        if self._dull_bytes > _MAX_DULL_BYTES:
            self._dull, self._dull_bytes = set(), 0
        self._dull |= shapes
        self._dull_bytes += sum(map(len, shapes)) + 100 * len(shapes)


def _scan_overlong(line: bytes, number: int, keywords: Sequence[bytes], visit: Visit) -> None:
    """Visit the pieces around the keywords. They overlap, so that one has each message whole."""
    lower, step = line.translate(_LOWER), MAX_LINE - 2 * _OVERLAP
    starts = set()
    for keyword in keywords:
        start = -step
        while (hit := lower.find(keyword, start + step)) >= 0:
            starts.add(start := hit - hit % step)
    for start in sorted(starts):
        visit(number, _decode(line[max(start - _OVERLAP, 0) : start + step + _OVERLAP]), "")


def _containing(keywords: Sequence[bytes], shapes: set[bytes]) -> set[bytes]:
    text, found = b"\n".join([b"", *shapes, b""]), set()
    for keyword in keywords:
        end = 0
        while (hit := text.find(keyword, end)) >= 0:
            end = text.index(b"\n", hit)
            found.add(text[text.rindex(b"\n", 0, hit) + 1 : end])
    return found


def _text_blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    """The content in UTF-8, or in whatever superset of ASCII it came."""
    try:
        read = (
            gzip.GzipFile(fileobj=stream).read if stream.peek(2)[:2] == b"\x1f\x8b" else stream.read
        )
        first = read(_BLOCK)
        blocks: Iterator[bytes] = chain([first], iter(lambda: read(_BLOCK), b""))
        if encoding := _utf16_of(first):
            blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
        first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        # A log that was truncated while open starts with a hole of zeros.
        sample = (first.lstrip(b"\0") or first)[:8192]
        if len(sample.translate(None, _NEVER_IN_TEXT)) < len(sample) * 0.92 - 4:
            raise BadInput("is a binary file, not a log")
        # Carriage returns end lines only in a short file with no other ends; else they redraw one.
        is_short = len(first) < _BLOCK // 4
        yield first.replace(b"\r", b"\n") if is_short and b"\n" not in first else first
        yield from blocks
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"is a damaged gzip file ({error})") from None


def _utf16_of(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[0:512:2], start[1:512:2]
    for encoding, low, high in (("utf-16-le", even, odd), ("utf-16-be", odd, even)):
        if high.count(0) > 0.7 * len(high) and low.count(0) < 0.1 * len(low):
            return encoding
    return None


def _decode(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("latin-1")
