"""From an error's message to the `match` of a repro, which is committed and so holds no secret.

Only plain words are copied. Any other word may be a value, and becomes a wildcard.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from pytest_cudarepro._diagnosis.patterns.row import Source
from pytest_cudarepro._diagnosis.signatures import read_line
from pytest_cudarepro._facts.failure import Failure
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._util.secrets import Secrets, names_a_credential

_NOT_IN_ITS_OWN_WORDS = (
    Kind.COLLECTIVE_TIMEOUT,
    Kind.HANG,
    Kind.PEER_LOST,
    Kind.HOST_OUT_OF_MEMORY,
    Kind.STOPPED,
)
"""In a test, the plugin notices these before the program that has reported them in the log."""
_MOST_WORDS = 12
_ANY_WORD = r"\S+"
_WORD = re.compile(
    r"[\[(]?(?!0x)(?P<core>[\w-]{1,40}|is/are)(?:\(s?\))?[\])]?[,:.]?",
    re.ASCII,
)
_QUOTED_NAME = re.compile(r"(?:'\w+'|`\w+(?:\(\))?`)[,:.]?")
_END_OF_MARKDOWN = re.compile(r"^([^`*]*[^`*\s])[`*].*")
"""A mark that closes what has begun before the message."""
_BEFORE_A_MESSAGE = re.compile(r"\w(?:Error|Exception): |NCCL WARN |={9} ")
_LETTERS = r"(?:[A-Z]?[a-z]{1,15}|[A-Z]{1,5}s?)"
_PLAIN = re.compile(
    # Words of prose.
    rf"{_LETTERS}(?:[-/]{_LETTERS})?"
    # Names in snake_case or in CAPITALS.
    r"|_{0,2}[a-z]{1,12}(?:_[a-z]{1,12}){0,3}_{0,2}|[A-Z]{1,12}(?:_[A-Z]{1,12}){1,3}"
    # The names of NVIDIA's functions and errors, and a lone dash.
    r"|(?:cu|nccl|nv)[a-z]*(?:[A-Z][a-z]{2,}|[A-Z]+$)+|(?:CU|NCCL|NV)(?:[A-Z_]+|[A-Z]?[a-z]+)|-"
    # Numbers, sizes, and the names of torch's that have a number.
    r"|-?\d+(?:x\d+)*[A-Za-z]{0,3}|(?:mat|batch|dim|rank|b?float|u?int|complex|fp|bf|sm_)\d+"
)
_UNSPEAKABLE = re.compile(r"[b-df-hj-np-tv-xz]{6}")
"""Six consonants in a row are a sign of a random string."""
_BEFORE_A_NAME = re.compile(r"(?:user(?:name)?|account|host(?:name)?):?", re.IGNORECASE)
_OF_MODELS = re.compile(r"\w*tokens|keys|key\(s\)")
"""These are a text's tokens and a checkpoint's keys, and the words after them tell errors apart."""


def match(found: Failure, secrets: Secrets) -> str | None:
    """The words of the error that should recur: no place, no particular number and no secret."""
    if found.kind is Kind.CRASH:
        return found.signal
    if found.kind in _NOT_IN_ITS_OWN_WORDS:
        return None
    text = secrets.hide(found.message)
    if nccl := re.search(r"Cuda failure (?:\d+ )?('[A-Za-z ]+')", text):
        return rf"Cuda failure (\d+ )?{nccl[1]}"
    if missing := re.match(r"KeyError: '([^']*)'", text):
        key = missing[1]
        if _is_plain(key) and not re.search(r"\d{4}", key):
            return missing[0]
        return "KeyError"
    if found.kind is Kind.DEVICE_SIDE_ASSERT:
        return "device-side assert"  # a kernel's own words are not in the exception

    reading = read_line(found.message)
    if reading and reading.source is Source.SUPERVISOR:
        return None
    raised = re.match(r"(?:[\w.]*\.)?(\w+(?:Error|Exception)): ", text)
    message = _BEFORE_A_MESSAGE.split(text)[-1]
    if reading and reading.words and reading.kind is not Kind.SANITIZER_FINDING:
        known = re.search(f"(?i)(?:CUDA (?:driver )?error: )?{re.escape(reading.words)}.*", text)
        if known:
            message = known[0]
    elif raised and names_a_credential(raised[1]):
        return raised[1]  # the message of an InvalidTokenError may be just the token

    words = list(_recurring_words(_END_OF_MARKDOWN.sub(r"\1", message)))
    if set(words) <= {_ANY_WORD}:
        return None
    return " ".join(words).rstrip(",:.")


def match_of_a_job(found: Failure, secrets: Secrets) -> str | None:
    """As `match`, or else the failure's file and call. Its line would move with the next edit."""
    if words := match(found, secrets):
        return words
    if found.line is None and found.exit_code:
        return rf"exit code {found.exit_code}\b"
    if found.line is None or secrets.first_in(found.line):
        return None
    file, _, _ = found.line.rpartition(":")
    pattern = rf"in {re.escape(file)}:\d+"
    # A test records no ops, so its headline names only a collective.
    if found.call and not found.op:
        pattern += f", which called {found.call.name}"
    return pattern


def _recurring_words(message: str) -> Iterator[str]:
    """A pattern for each word of the first sentence.

    They end at the first path, address or secret, and after a word such as `password`.
    """
    for word in message.split()[:_MOST_WORDS]:
        parts = _WORD.fullmatch(word)
        if _QUOTED_NAME.fullmatch(word):
            yield _ANY_WORD
        elif parts is None:
            return
        elif _is_plain(parts["core"]):
            yield _with_any_numbers(word.removesuffix("."))
        else:
            yield _ANY_WORD
        if word.endswith(".") or _announces_a_secret(word):
            return


def _with_any_numbers(word: str) -> str:
    # re.escape would escape hyphens too, which makes the pattern harder to read.
    escaped = re.sub(r"[][().]", r"\\\g<0>", word)
    return re.sub(r"\d+", r"\\d+", escaped)


def _announces_a_secret(word: str) -> bool:
    if _OF_MODELS.fullmatch(word):
        return False
    return names_a_credential(word) or bool(_BEFORE_A_NAME.fullmatch(word))


def _is_plain(word: str) -> bool:
    return bool(_PLAIN.fullmatch(word)) and not _UNSPEAKABLE.search(word)
