"""Streaming a log of any size, to find the few lines that are worth reading.

A training log repeats a few shapes of line with other numbers in them. So each block is reduced to
the set of its lines without digits, and only the shapes not yet known to be dull are searched.
Shapes are bytes, because `str.translate` is slow on text that is not all ASCII.
"""

from __future__ import annotations

import io
import re
import string
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain, compress, count
from typing import NamedTuple, Protocol

from pytest_cudarepro._diagnosis.signatures import MAX_LINE
from pytest_cudarepro._logs.decoding import BLOCK, text_blocks
from pytest_cudarepro._util.text import without_colour

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_DIGITS = string.digits.encode()
_MOST_DULL_BYTES = 8 << 20
_BYTES_OF_AN_ENTRY = 100
_MOST_TELLING_WORDS = 20_000
_LONGEST_TELLING_WORD = 100

# A line longer than MAX_LINE is read in pieces, each of which gets the line's prefix.
_PREFIX = re.compile(r"(?:\[[^]]*\]:?|\([^)]*\)| *\d+:| )+")
_LONGEST_PREFIX = 128
_OVERLAP = 512
_STEP = MAX_LINE - 2 * _OVERLAP - _LONGEST_PREFIX
_MOST_PIECES = 32
_MOST_OF_A_LINE = 16 << 20
"""Past either of these, only the end of a line is read."""


class Visitor(Protocol):
    """What reads the lines that a scan finds."""

    wants_until: int
    """It gets every line up to this one, whatever they hold."""

    @property
    def wants_the_rest(self) -> bool:
        """Whether it is to skim the text between its visits."""

    def visit(self, number: int, line: str, line_before: str) -> bool:
        """Read a line, and return False if no line of its shape matters."""

    def skim(self, text: str) -> None:
        """Take in the lines from its last visit up to the next."""


class Keywords(NamedTuple):
    """Words in lower case, without spaces or digits. A line without one is not worth a visit."""

    of_lines: Collection[str]
    of_overlong_lines: Collection[str]
    """These are rarer: the pieces of such a line never repeat, so each hit costs a visit."""


class LogScanner:
    """One pass over a log, in bounded memory.

    `head` is read at once. `scan` reads the rest, and can be called only once. After it, `tail` and
    `lines` hold the end of the log and its length. Only a line feed ends a line.
    """

    def __init__(self, stream: io.BufferedReader) -> None:
        self._blocks = text_blocks(stream)
        self.head = next(self._blocks, "")
        self.tail = self.head
        self.lines = 0

    def scan(self, keywords: Keywords, visitor: Visitor) -> None:
        search = _LineSearch(keywords, visitor)
        last_blocks: deque[str] = deque(maxlen=2)
        for block in chain([self.head], self._blocks):
            last_blocks.append(block)
            search.feed(block)
        # The last line may lack its end.
        search.feed("\n")
        self.tail = "".join(last_blocks)
        self.lines = search.next_number


class _LineSearch:
    """Cuts blocks of text into lines, and shows the visitor those that have a keyword.

    The unfinished line at the end of a block waits for the next. It never grows past a few blocks:
    its start is then searched and dropped.
    """

    def __init__(self, keywords: Keywords, visitor: Visitor) -> None:
        self.next_number = 1
        self._visitor = visitor
        self._finder = _KeywordFinder(keywords.of_lines)
        self._overlong_finder = _KeywordFinder(keywords.of_overlong_lines)
        self._dull_shapes = _DullTexts()
        self._last_line = ""
        self._unfinished = ""
        # These two count what has been dropped of the unfinished line.
        self._pieces_visited = 0
        self._characters_dropped = 0

    def feed(self, block: str) -> None:
        text = self._unfinished + block
        end = text.rfind("\n")
        self._unfinished = text[end + 1 :]
        if end >= 0:
            self._search_lines(text)
            self._last_line = text[text.rfind("\n", 0, end) + 1 : end]
            self._pieces_visited = 0
            self._characters_dropped = 0
        if len(self._unfinished) > 2 * BLOCK:
            self._shorten_unfinished_line()

    def _shorten_unfinished_line(self) -> None:
        line = self._unfinished
        cut = len(line) - BLOCK
        if self._pieces_visited < _MOST_PIECES and self._characters_dropped < _MOST_OF_A_LINE:
            self._pieces_visited += self._search_overlong(self.next_number, line[: cut + _OVERLAP])
        self._unfinished = line[cut:]
        self._characters_dropped += cut

    def _search_lines(self, text: str) -> None:
        """Search all lines of the text but its last, which is unfinished."""
        shapes = text.encode().translate(_LOWER, _DIGITS).split(b"\n")
        shapes.pop()
        fresh = set(shapes).difference(self._dull_shapes.known)
        wanted = self._finder.lines_with_keywords(fresh)
        self._dull_shapes.add(fresh - wanted)
        if wanted or self._visitor.wants_until >= self.next_number:
            self._visit_wanted(text.split("\n"), shapes, wanted)
        elif self._visitor.wants_the_rest:
            self._visitor.skim(text[: text.rfind("\n")])
        self.next_number += len(shapes)

    def _visit_wanted(self, lines: list[str], shapes: list[bytes], wanted: set[bytes]) -> None:
        # This is lazy, so a shape that proves dull is passed over in the rest of the block.
        hits = compress(count(), map(wanted.__contains__, shapes))
        skimmed = 0
        for index in self._with_following_lines(hits, len(shapes)):
            self._skim(lines, skimmed, index)
            skimmed = index
            number = self.next_number + index
            line = lines[index]
            if len(line) > MAX_LINE:
                self._search_overlong(number, line)
                continue
            line_before = self._last_line
            if index > 0:
                line_before = lines[index - 1]
            if not self._visitor.visit(number, line, line_before[-MAX_LINE:]):
                wanted.discard(shapes[index])
                self._dull_shapes.add({shapes[index]})
        self._skim(lines, skimmed, len(shapes))

    def _skim(self, lines: list[str], start: int, end: int) -> None:
        if self._visitor.wants_the_rest:
            self._visitor.skim("\n".join(lines[start:end]))

    def _with_following_lines(self, hits: Iterator[int], lines: int) -> Iterator[int]:
        """The index of each hit, and of each line for which the visitor has asked by then."""
        index = 0
        while True:
            if self.next_number + index > self._visitor.wants_until:
                index = next(filter(index.__le__, hits), lines)
            if index >= lines:
                return
            yield index
            index += 1

    def _search_overlong(self, number: int, line: str) -> int:
        """Visit the pieces around the keywords, and return how many those were.

        The pieces overlap, so that one of them has each message whole.
        """
        # With one byte for each character, a position holds for the line too.
        lower = line.encode("ascii", "replace").translate(_LOWER)
        starts = set()
        for keyword in self._overlong_finder.keywords_in(lower.translate(None, _DIGITS)):
            hit = lower.find(keyword)
            while hit >= 0:
                start = hit - hit % _STEP
                starts.add(start)
                hit = lower.find(keyword, start + _STEP)
        chosen = sorted(starts)
        del chosen[_MOST_PIECES // 2 : -_MOST_PIECES // 2]

        prefix = _PREFIX.match(without_colour(line[:_LONGEST_PREFIX]))
        for start in chosen:
            piece = line[max(start - _OVERLAP, 0) : start + _STEP + _OVERLAP]
            if prefix and start > 0:
                piece = prefix[0] + piece
            self._visitor.visit(number, piece, "")
        return len(chosen)


class _DullTexts:
    """Texts that need no second look. They are forgotten when they grow too many."""

    def __init__(self) -> None:
        self.known: set[bytes] = set()
        self._bytes = 0

    def add(self, texts: set[bytes]) -> None:
        if self._bytes > _MOST_DULL_BYTES:
            self.known = set()
            self._bytes = 0
        self.known |= texts
        self._bytes += sum(map(len, texts)) + _BYTES_OF_AN_ENTRY * len(texts)


class _KeywordFinder:
    """Finds keywords in shapes, and remembers which words have them.

    Words repeat even where lines do not, so the number of keywords hardly matters.
    """

    def __init__(self, keywords: Collection[str]) -> None:
        self._keywords = [keyword.encode() for keyword in keywords]
        self._dull_words = _DullTexts()
        self._keywords_of_words: dict[bytes, list[bytes]] = {}

    def lines_with_keywords(self, shapes: set[bytes]) -> set[bytes]:
        text = _as_lines(shapes)
        found: set[bytes] = set()
        for keyword in self.keywords_in(text):
            found.update(_lines_with(keyword, text))
        return found

    def keywords_in(self, text: bytes) -> set[bytes]:
        if len(self._keywords_of_words) > _MOST_TELLING_WORDS:
            self._keywords_of_words = {}
        every_word = text.split()
        if self._dull_words.known.issuperset(every_word):  # which is quicker than making a set
            return set()
        words = set(every_word).difference(self._dull_words.known)
        found: set[bytes] = set()
        for word in words.intersection(self._keywords_of_words):
            found.update(self._keywords_of_words[word])
        new_words = words.difference(self._keywords_of_words)
        if new_words:
            found |= self._learn(new_words)
        return found

    def _learn(self, words: set[bytes]) -> set[bytes]:
        """Sort new words into dull and telling ones, and return the keywords that they have."""
        text = _as_lines(words)
        found = set(filter(text.__contains__, self._keywords))
        for keyword in found:
            for word in _lines_with(keyword, text):
                words.discard(word)
                if len(word) < _LONGEST_TELLING_WORD:
                    self._keywords_of_words.setdefault(word, []).append(keyword)
        self._dull_words.add(words)
        return found


def _as_lines(texts: set[bytes]) -> bytes:
    """The texts with a line feed before and after each, as `_lines_with` needs them."""
    return b"\n".join([b"", *texts, b""])


def _lines_with(keyword: bytes, text: bytes) -> Iterator[bytes]:
    hit = text.find(keyword)
    while hit >= 0:
        start = text.rindex(b"\n", 0, hit) + 1
        end = text.index(b"\n", hit)
        yield text[start:end]
        hit = text.find(keyword, end)
