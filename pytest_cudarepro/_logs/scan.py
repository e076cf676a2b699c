"""Streaming a log of any size and encoding, to find the few lines that are worth reading.

A training log repeats a few shapes of line with other numbers in them. So each block is reduced to
the set of its lines without digits, and only the shapes not yet known to be dull are searched.
"""

from __future__ import annotations

import gzip
import io
import re
import string
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain, compress, count, islice
from typing import NamedTuple, Protocol

import webencodings

from pytest_cudarepro._diagnosis.signatures import MAX_LINE
from pytest_cudarepro._util.errors import BadInput

_BLOCK = 1 << 18
_OVERLAP = 512
_MAX_DULL_BYTES = 8 << 20
_MOST_TELLING_WORDS = 20_000
_PREFIX = re.compile(rb"(?:\x1b\[[\d;]*m|\[[^]]*\]:?|\([^)]*\)| *\d+:| )+")
_PREFIX_BYTES = 128
_MOST_PIECES = 32
_MOST_OF_A_LINE = 16 << 20
"""Past either of these, only the end of a line is read."""
_MAGIC = (b"\x7fELF", b"PK\x03\x04", b"\x89PNG", b"\x89HDF", b"\x93NUMPY", b"GGUF")
_BINARY_BLOCKS, _BLOCKS_OF_A_HEADER = 4, 100
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_DIGITS = string.digits.encode()
_NEVER_IN_TEXT = bytes(set(range(1, 32)).difference(b"\a\b\t\n\f\r\x1b"))


class Visitor(Protocol):
    wants_until: int
    """It gets every line up to this one, whatever they hold."""

    def visit(self, number: int, line: str, line_before: str) -> bool:
        """False if no line of its shape matters."""


class Keywords(NamedTuple):
    """In lower case, without spaces or digits. A line without one is not worth a visit."""

    of_lines: Collection[str]
    of_overlong_lines: Collection[str]
    """Rarer ones: the pieces of such a line never repeat, so each hit costs a visit."""


class NotText(BadInput):
    pass


class LogScanner:
    def __init__(self, stream: io.BufferedReader) -> None:
        self._blocks = _text_blocks(stream)
        self._first = next(self._blocks, b"")
        self._dull = _SeenShapes()
        self.head = self.tail = _text(self._first)
        """The start of the log and, once it is scanned, its end."""
        self.lines = 0

    def scan(self, keywords: Keywords, visitor: Visitor) -> None:
        usual, rare = map(_Finder, keywords)
        number, before, rest, pieces, length = 1, b"", b"", 0, 0
        last = deque([self._first], maxlen=3)
        for block in chain([self._first], self._blocks, [b"\n"]):
            last.append(block)
            text, newline, rest = (rest + block).rpartition(b"\n")
            if newline:
                number += self._scan_lines(text, number, before, (usual, rare), visitor)
                before, pieces, length = text.rpartition(b"\n")[2], 0, 0
            if len(rest) > 2 * _BLOCK:
                if pieces < _MOST_PIECES and length < _MOST_OF_A_LINE:
                    pieces += _scan_overlong(rest[: _OVERLAP - _BLOCK], number, rare, visitor)
                rest, length = rest[-_BLOCK:], length + len(rest) - _BLOCK
        self.lines = number
        if last[1] is not self._first:
            self.tail = _text(b"".join(last))

    def _scan_lines(
        self,
        text: bytes,
        first: int,
        before: bytes,
        finders: tuple[_Finder, _Finder],
        visitor: Visitor,
    ) -> int:
        shapes = text.translate(_LOWER, _DIGITS).split(b"\n")
        fresh = set(shapes).difference(self._dull.known)
        wanted = finders[0].lines_with_keywords(fresh)
        self._dull.add(fresh - wanted)
        lines = text.split(b"\n") if wanted else []
        hits = compress(count(), map(wanted.__contains__, shapes)) if wanted else iter(())
        for index in _with_sequels(hits, lambda: min(visitor.wants_until - first, len(lines) - 1)):
            line, previous = lines[index], lines[index - 1] if index else before
            if len(line) > MAX_LINE:
                _scan_overlong(line, first + index, finders[1], visitor)
            elif not visitor.visit(first + index, _text(line), _text(previous[-MAX_LINE:])):
                wanted.discard(shapes[index])
                self._dull.add({shapes[index]})
        return len(shapes)


def _with_sequels(hits: Iterator[int], last_wanted: Callable[[], int]) -> Iterator[int]:
    index = -1
    for hit in hits:
        if hit > index:
            yield (index := hit)
            while index < last_wanted():
                yield (index := index + 1)


class _SeenShapes:
    """Texts that need no second look. They are forgotten when they grow too many."""

    def __init__(self) -> None:
        self.known: set[bytes] = set()
        self._bytes = 0

    def add(self, texts: set[bytes]) -> None:
        if self._bytes > _MAX_DULL_BYTES:
            self.known, self._bytes = set(), 0
        self.known |= texts
        self._bytes += sum(map(len, texts)) + 100 * len(texts)


class _Finder:
    """Words repeat even where lines do not, so the number of keywords hardly matters."""

    def __init__(self, keywords: Collection[str]) -> None:
        self._keywords = [keyword.encode() for keyword in keywords]
        self._dull = _SeenShapes()
        self._telling: dict[bytes, list[bytes]] = {}

    def keywords_in(self, shape: bytes) -> set[bytes]:
        words = set(shape.split()).difference(self._dull.known)
        if len(self._telling) > _MOST_TELLING_WORDS:
            self._telling = {}
        found = {key for word in words.intersection(self._telling) for key in self._telling[word]}
        if new := words.difference(self._telling):
            text = b"\n".join([b"", *new, b""])
            for keyword in filter(text.__contains__, self._keywords):
                found.add(keyword)
                for word in _lines_with(keyword, text):
                    new.discard(word)
                    if len(word) < 100:
                        self._telling.setdefault(word, []).append(keyword)
            self._dull.add(new)
        return found

    def lines_with_keywords(self, shapes: set[bytes]) -> set[bytes]:
        text = b"\n".join([b"", *shapes, b""])
        return {line for keyword in self.keywords_in(text) for line in _lines_with(keyword, text)}


def _lines_with(keyword: bytes, text: bytes) -> Iterator[bytes]:
    end = 0
    while (hit := text.find(keyword, end)) >= 0:
        end = text.index(b"\n", hit)
        yield text[text.rindex(b"\n", 0, hit) + 1 : end]


def _scan_overlong(line: bytes, number: int, finder: _Finder, visitor: Visitor) -> int:
    """Visit the pieces around the keywords. They overlap, so that one has each message whole."""
    lower, step = line.translate(_LOWER), MAX_LINE - 2 * _OVERLAP - _PREFIX_BYTES
    starts = set()
    for keyword in finder.keywords_in(lower.translate(None, _DIGITS)):
        start = -step
        while (hit := lower.find(keyword, start + step)) >= 0:
            starts.add(start := hit - hit % step)
    chosen, prefix = sorted(starts), _PREFIX.match(line, 0, _PREFIX_BYTES)
    del chosen[_MOST_PIECES // 2 : -_MOST_PIECES // 2]
    for start in chosen:
        piece = line[max(start - _OVERLAP, 0) : start + step + _OVERLAP]
        visitor.visit(number, _text(prefix[0] + piece if start and prefix else piece), "")
    return len(chosen)


def _text_blocks(stream: io.BufferedReader) -> Iterator[bytes]:
    """The content in UTF-8, since bytes are faster to search than strings."""
    try:
        is_gzip = stream.peek(2)[:2] == b"\x1f\x8b"
        is_known_format = stream.peek(8).startswith(_MAGIC)
        read = gzip.GzipFile(fileobj=stream).read if is_gzip else stream.read
        texts, _ = webencodings.iter_decode(iter(lambda: read(_BLOCK), b""), "utf-8")
        raw = (text.encode() for text in texts)
        start = next(raw, b"")
        # A log that was truncated while open has runs of zeros, and so has UTF-16 without a mark.
        blocks = filter(None, (block.replace(b"\0", b"") for block in chain([start], raw)))
        first = next(blocks, b"")
        if is_known_format or (start and _is_binary(first[:8192])):
            raise NotText("is a binary file, not a log")
        # Carriage returns end lines only in a short file with no other ends; else they redraw one.
        is_short = len(first) < _BLOCK // 4
        yield first.replace(b"\r", b"\n") if is_short and b"\n" not in first else first
        # A checkpoint may begin with a long header in JSON.
        in_a_row = 0
        for block in islice(blocks, _BLOCKS_OF_A_HEADER):
            in_a_row = in_a_row + 1 if _is_binary(block[:8192]) else 0
            if in_a_row == _BINARY_BLOCKS:
                raise NotText("is a binary file, not a log")
            yield block
        yield from blocks
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"is a damaged gzip file ({error})") from None


def _is_binary(sample: bytes) -> bool:
    characters = sample.replace("\ufffd".encode(), b"?")
    controls = len(characters) - len(characters.translate(None, _NEVER_IN_TEXT))
    return not characters or controls > len(characters) * 0.08 + 4


def _text(piece: bytes) -> str:
    return piece.decode(errors="ignore")  # a piece may begin or end within a character
