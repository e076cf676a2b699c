"""Splitting a shell script into commands and words, and giving a word's value. Nothing runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from pytest_cudarepro._util.errors import BadInput

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
UNKNOWN = "\0"
"""It stands for the part of a value that only running the script would give."""
_DEEPEST, _LONGEST_VALUE = 200, 100_000
_CLOSERS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}"}
_PREFIXES = ("then", "else", "elif", "do", "!", "env", "exec", "nohup", "sudo", "time")
_SURE_TO_SUCCEED = ("cd", "declare", "export")
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_SUBSTITUTION = rf"\${_BRACKETS}|`[^`]*`|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}"
_QUOTED = r'''"(?:\\.|\$\([^()]*\)|\$(?!\([^()]*\))|[^"\\$])*"'''
_ARRAY = r"(?<==)\((?:(?<=[\s(])#[^\n]*\n|(?<![\s(])#|[^()#]|\([^()]*\))*\)"
_TOKEN = re.compile(
    rf"""\\\n|#[^\n]*|<<<|<<-?\s*["'\\]?(?P<here>\w+)["']?|(?P<word>\((?=\(){_BRACKETS}"""
    rf"""|(?:\\.|'[^']*'|{_QUOTED}|{_SUBSTITUTION}|{_ARRAY}|[<>]&|&>|(?!<<)[^\s;&|()])+)"""
    r"|(?P<end>&&|\|\||[\n;&|()])",
    re.DOTALL,
)
_PART = re.compile(
    rf"""\\(?P<escaped>.)|(?P<quote>["'])|\$(?P<name>{NAME})"""
    rf"|\$\{{(?P<braced>{NAME})(?:(?P<colon>:?)[-=](?P<default>[^{{}}]*))?\}}"
    rf"|(?P<unknown>{_SUBSTITUTION}|`|\$[({{\[\d@*#?$!']|\A[~(])|.",
    re.DOTALL,
)


@dataclass(frozen=True, kw_only=True)
class Command:
    words: list[str]
    """Without keywords, and without `env` and the like in front."""
    has_env: bool
    is_conditional: bool
    """It is in a branch, a loop, a function or a subshell."""
    is_in_function: bool
    document: str
    """The here-document that follows it."""


def commands(text: str) -> Iterator[Command]:
    closers: list[str] = []  # the word that will close each open block
    is_chained = False
    for words, end, document in _split(text):
        words = words[2:] if words[:1] == ["function"] else words
        keywords = list(takewhile(lambda word: word in _CLOSERS or word in _PREFIXES, words))
        closers += [_CLOSERS[word] for word in keywords if word in _CLOSERS]
        if keywords[-1:] == ["for"]:  # it stays, as it sets a variable
            keywords.pop()
        words = words[len(keywords) :]
        if words and closers[-1:] == words[:1]:
            words = words[1:]
            closers.pop()
        if len(closers) > _DEEPEST:
            raise BadInput(f"has more than {_DEEPEST} blocks or brackets that are open at once")
        yield Command(
            words=words,
            has_env="env" in keywords,
            is_conditional=is_chained or bool(closers),
            is_in_function="}" in closers,
            document=document,
        )
        if end == "(":
            closers.append(")")
        elif end == ")" and closers[-1:] == [")"]:  # otherwise it ends a pattern of a `case`
            closers.pop()
        only_assigns = all(re.match(rf"{NAME}=(?!.*(?:\$\(|`))", word) for word in words)
        is_sure = bool(words) and not is_chained and (only_assigns or words[0] in _SURE_TO_SUCCEED)
        is_chained = end == "||" or (end == "&&" and not is_sure)


def _split(text: str) -> Iterator[tuple[list[str], str, str]]:
    """Each command's words, the operator or line break after them, and its here-document."""
    words: list[str] = []
    position, here, text = 0, None, f"{text}\n\n"
    while token := _TOKEN.search(text, position):
        position, here = token.end(), token["here"] or here
        if token["word"]:
            words.append(token["word"].replace("\\\n", ""))
        elif here and token["end"] == "\n":
            last_line = re.compile(rf"(?m)^\t*{here}$").search(text, position)
            end = last_line.end() if last_line else len(text)
            yield words, "\n", text[position:end]
            words, position, here = [], end, None
        elif token["end"] and (words or token["end"] != "\n"):
            yield words, token["end"], ""
            words = []


def expand(word: str, value_of: Callable[[str], str | None]) -> str:
    """`value_of` gives None for a variable that nothing in the script can have set."""
    value, is_quoted, position = "", False, 0
    while part := _PART.match(word, position):
        position = part.end()
        if part["quote"] == "'" and not is_quoted:
            literal = word[position:].partition("'")[0]
            value, position = value + literal, position + len(literal) + 1
        elif part["quote"] == '"':
            is_quoted = not is_quoted
        elif name := part["name"] or part["braced"]:
            inner = value_of(name)
            if part["default"] is not None and (inner is None or (part["colon"] and not inner)):
                inner = expand(part["default"], value_of)
            value += UNKNOWN if inner is None or len(value + inner) > _LONGEST_VALUE else inner
        elif part["unknown"]:
            value += UNKNOWN
        elif part["escaped"] and (not is_quoted or part["escaped"] in '"$`\\'):
            value += part["escaped"]
        else:
            value += part[0]
    return value
