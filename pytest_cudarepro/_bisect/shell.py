"""Splitting a shell script into commands and words, and giving a word's value. Nothing runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pytest_cudarepro._util.errors import BadInput

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
UNKNOWN = "\0"
"""It stands for the part of a value that only running the script would give."""

_MOST_OPEN_BLOCKS = 200
_LONGEST_VALUE = 100_000
_CLOSERS = {"if": "fi", "case": "esac", "for": "done", "while": "done", "until": "done", "{": "}"}
_PREFIXES = ("then", "else", "elif", "do", "!", "env", "exec", "nohup", "sudo", "time")
_SURE_TO_SUCCEED = ("cd", "declare", "export")
_ASSIGNMENT_THAT_RUNS_NOTHING = re.compile(rf"{NAME}=(?!.*(?:\$\(|`))")

_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"  # They may be nested three deep.
_SUBSTITUTION = rf"\${_BRACKETS}|`[^`]*`|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}"
_DOUBLE_QUOTED = r'''"(?:\\.|\$\([^()]*\)|\$(?!\([^()]*\))|[^"\\$])*"'''
_ARRAY = r"(?<==)\((?:(?<=[\s(])#[^\n]*\n|(?<![\s(])#|[^()#]|\([^()]*\))*\)"
_ARITHMETIC = rf"\((?=\(){_BRACKETS}"
_PIECES_OF_A_WORD = [
    r"\\.",
    r"'[^']*'",
    _DOUBLE_QUOTED,
    _SUBSTITUTION,
    _ARRAY,
    r"[<>]&|&>",  # In a redirection, `&` does not end the command.
    r"(?!<<)[^\s;&|()]",
]
_TOKENS = [
    r"\\\n|#[^\n]*|<<<",  # These are passed over.
    r"""<<-?\s*["'\\]?(?P<delimiter>\w+)["']?""",  # A here-document will follow.
    rf"(?P<word>{_ARITHMETIC}|(?:{'|'.join(_PIECES_OF_A_WORD)})+)",
    r"(?P<operator>&&|\|\||[\n;&|()])",
]
_TOKEN = re.compile("|".join(_TOKENS), re.DOTALL)
_PARTS_OF_A_VALUE = [
    r"\\(?P<escaped>.)",
    r"""(?P<quote>["'])""",
    rf"\$(?P<name>{NAME})",
    rf"\$\{{(?P<braced_name>{NAME})(?:(?P<colon>:?)[-=](?P<default>[^{{}}]*))?\}}",
    rf"(?P<unknown>{_SUBSTITUTION}|`|\$[({{\[\d@*#?$!']|\A[~(])",
    r".",
]
_PART_OF_A_VALUE = re.compile("|".join(_PARTS_OF_A_VALUE), re.DOTALL)

ValueOf = Callable[[str], str | None]
"""It gives a variable's value, or None if nothing in the script can have set that."""


@dataclass(frozen=True, kw_only=True)
class ShellCommand:
    """One simple command, and where in the script it stands."""

    words: list[str]
    """They still have their quotes, but not the keywords, `env` and the like in front."""
    has_env: bool
    is_conditional: bool
    """It is in a branch, a loop, a function or a subshell."""
    is_in_function: bool
    here_document: str


def commands(text: str) -> Iterator[ShellCommand]:
    closers: list[str] = []  # For each open block, the word that will close it.
    rests_on_the_previous = False
    for all_words, operator, here_document in _split(text):
        keywords, words = _take_keywords(all_words)
        for keyword in keywords:
            if keyword in _CLOSERS:
                closers.append(_CLOSERS[keyword])
        if words and closers and words[0] == closers[-1]:
            words = words[1:]
            closers.pop()
        if len(closers) > _MOST_OPEN_BLOCKS:
            raise BadInput(
                f"has more than {_MOST_OPEN_BLOCKS} blocks or brackets that are open at once"
            )
        yield ShellCommand(
            words=words,
            has_env="env" in keywords,
            is_conditional=rests_on_the_previous or bool(closers),
            is_in_function="}" in closers,
            here_document=here_document,
        )

        if operator == "(":
            closers.append(")")
        elif operator == ")" and closers[-1:] == [")"]:  # Otherwise it ends a `case`'s pattern.
            closers.pop()
        if operator == "&&":
            rests_on_the_previous = rests_on_the_previous or not _is_sure_to_succeed(words)
        else:
            rests_on_the_previous = operator == "||"


def _take_keywords(words: list[str]) -> tuple[list[str], list[str]]:
    """The keywords and prefixes with which a command begins, and the rest of its words."""
    if words[:1] == ["function"]:
        words = words[2:]
    keywords = []
    for word in words:
        if word not in _CLOSERS and word not in _PREFIXES:
            break
        keywords.append(word)
    rest = words[len(keywords) :]
    if keywords[-1:] == ["for"]:  # It is a command too, as it sets a variable.
        return keywords, ["for", *rest]
    return keywords, rest


def _is_sure_to_succeed(words: list[str]) -> bool:
    if not words:
        return False
    if words[0] in _SURE_TO_SUCCEED:
        return True
    return all(_ASSIGNMENT_THAT_RUNS_NOTHING.match(word) for word in words)


def _split(text: str) -> Iterator[tuple[list[str], str, str]]:
    """Each command's words, the operator or line break after them, and its here-document."""
    text += "\n\n"  # The second ends a last line that ends in a backslash.
    words: list[str] = []
    delimiter = None
    position = 0
    while token := _TOKEN.search(text, position):
        position = token.end()
        operator = token["operator"]
        if token["delimiter"]:
            delimiter = token["delimiter"]
        elif token["word"]:
            words.append(token["word"].replace("\\\n", ""))
        elif operator == "\n" and delimiter:
            end = _end_of_here_document(text, position, delimiter)
            yield words, operator, text[position:end]
            words = []
            delimiter = None
            position = end
        elif operator == "\n" and not words:
            continue
        elif operator:
            yield words, operator, ""
            words = []


def _end_of_here_document(text: str, start: int, delimiter: str) -> int:
    last_line = re.compile(rf"(?m)^\t*{delimiter}$").search(text, start)
    if last_line:
        return last_line.end()
    return len(text)


def expand(word: str, value_of: ValueOf) -> str:
    """A word without its quotes and escapes, and with the values of its variables put in."""
    value = ""
    is_in_double_quotes = False
    position = 0
    while part := _PART_OF_A_VALUE.match(word, position):
        position = part.end()
        escaped = part["escaped"]
        if part["quote"] == "'" and not is_in_double_quotes:
            literal = word[position:].partition("'")[0]
            value += literal
            position += len(literal) + 1
        elif part["quote"] == '"':
            is_in_double_quotes = not is_in_double_quotes
        elif part["name"] or part["braced_name"]:
            inner = _value_of_variable(part, value_of)
            if inner is None or len(value) + len(inner) > _LONGEST_VALUE:
                inner = UNKNOWN
            value += inner
        elif part["unknown"]:
            value += UNKNOWN
        # In double quotes, a backslash escapes only these four.
        elif escaped and (not is_in_double_quotes or escaped in '"$`\\'):
            value += escaped
        else:
            value += part[0]
    return value


def _value_of_variable(part: re.Match[str], value_of: ValueOf) -> str | None:
    """The value of `$A`, `${A}`, `${A-default}` or `${A:-default}`."""
    if part["name"]:
        return value_of(part["name"])
    value = value_of(part["braced_name"])
    if part["default"] is None:
        return value
    if value is None or (value == "" and part["colon"]):
        return expand(part["default"], value_of)
    return value
