"""The variables that a launch script sets by plain assignments, or in Ray's runtime environment.

No control flow is followed, and no other file is opened. What rests on either is left out by name,
and so is whatever else looks like a variable but stands where it is not read.
"""

from __future__ import annotations

import json
import re
from itertools import pairwise, takewhile

from pytest_cudarepro._bisect.shell import NAME, UNKNOWN, Command, commands, expand
from pytest_cudarepro._util.errors import BadInput

_MOST_VARIABLES = 2000
_ASSIGNMENT = re.compile(rf"""(["']?)({NAME})(\+?)=(.*)""", re.DOTALL)
# `A=$A` changes nothing, and a long word with no underscore is more likely a key than a name.
_MENTION = re.compile(
    r"(?<![\w${/+-])([A-Z][A-Z\d]{0,11}(?:_[A-Z\d_]+)?)"
    r"""(?:=(?!=|\\?["']?\$\{?\1\b)|\\?["'] ?:)"""
)
_DECLARING = ("export", "declare", "typeset", "readonly", "local")
_HARMLESS = ("", "[", "[[", "cd", "echo", "mkdir", "pkill", "printf", "rm", "set", "sleep", "test")
_COMPUTING = re.compile(r"(?:for|read|let|unset|getopts|mapfile|printf -v|:|export -n) |\(\(")
_NOT_KNOWN = "only running the file would give the value"
_NOT_PLAIN = "no plain assignment sets that"


class Script:
    def __init__(self, *, exports_all: bool) -> None:
        self._exports_all = exports_all
        self._has_sourced = False
        self._shell: dict[str, str] = {}
        self._exported: set[str] = set()
        self._in_functions: set[str] = set()  # a call may set these at any later time
        self._given: dict[str, str] = {}  # what the job gets
        self._launched: dict[str, str] = {}  # what an earlier program has got
        self._unread: dict[str, str] = {}  # the reason for each

    def result(self) -> tuple[dict[str, str], dict[str, str]]:
        """The values, and the reason for each name that is left out."""
        unknown = {name: _NOT_KNOWN for name, value in self._given.items() if UNKNOWN in value}
        left_out = self._unread | unknown
        return {name: self._given[name] for name in self._given if name not in left_out}, left_out

    def read(self, text: str) -> None:
        self._mention("\n".join(re.findall(r"(?m)^#SBATCH .*", text)))
        for command in commands(text):
            assignments = list(takewhile(_ASSIGNMENT.fullmatch, command.words))
            program, *arguments = command.words[len(assignments) :] or [""]
            for word in assignments:
                self._assign(word, command, is_exported=bool(program), lasts=not program)
            self._follow(program, arguments, command)
            self._mention(command.document)

    def _follow(self, program: str, arguments: list[str], command: Command) -> None:
        line = " ".join([program, *arguments])
        if computing := _COMPUTING.match(line):
            names = line[computing.end() :].partition(" in ")[0]
            for name in re.findall(rf"(?<![\w$-]){NAME}", names):
                self._set(name, UNKNOWN, command, is_exported=False, lasts=True)
        elif program in _DECLARING:
            is_exported = bool(re.match(r"export|\w+ -\w*x", line))
            for word in arguments:
                self._assign(word, command, is_exported=is_exported, lasts=True)
        elif switch := re.match(r"set (?:.* )?([-+])(?:\w*a\w*\b|\w*o allexport)", line):
            self._exports_all = switch[1] == "-"
        elif program in ("source", ".", "eval"):
            self._skip_file(arguments[0] if arguments and program != "eval" else program)
            self._mention(line)
            self._shell, self._has_sourced = dict.fromkeys(self._shell, UNKNOWN), True
        elif program not in _HARMLESS:
            self._follow_launcher([program, *arguments], command)

    def _follow_launcher(self, words: list[str], command: Command) -> None:
        for before, word in pairwise(["", *words]):
            option, value = word.split("=", 1) if re.match(r"--[\w-]+=", word) else (before, word)
            if option == "--runtime-env-json":
                self._read_runtime_environment(expand(value, self._value_of), command)
            elif option in ("--runtime-env", "--env-file"):
                self._skip_file(value)
            else:
                self._mention(word)
        if command.has_env:
            self._mention_expansion(words[0])
        self._launched |= self._given

    def _read_runtime_environment(self, text: str, command: Command) -> None:
        try:
            variables = json.loads(text, strict=False).get("env_vars", {}).items()
        except (ValueError, AttributeError, RecursionError):
            variables = None
        if variables is None or not all(re.fullmatch(NAME, name) for name, _ in variables):
            self._unread["--runtime-env-json"] = _NOT_KNOWN
            self._mention(text)
            return
        for name, value in variables:
            self._unread.pop(name, None)  # the JSON was mentioned where it was written
            self._launched.pop(name, None)  # it overrides what `ray start` had
            is_plain = isinstance(value, str) and "${" not in value  # Ray fills that in
            self._set(name, value if is_plain else UNKNOWN, command, is_exported=True, lasts=False)

    def _assign(self, word: str, command: Command, *, is_exported: bool, lasts: bool) -> None:
        if parts := _ASSIGNMENT.fullmatch(word):
            quote, name, adds, text = parts.groups()  # `export "A=b c"` is `export A="b c"`
            start = self._value_of(name) if adds else ""
            value = (UNKNOWN if start is None else start) + expand(quote + text, self._value_of)
            self._set(name, value, command, is_exported=is_exported, lasts=lasts)
            if name not in self._given or text.startswith("("):
                self._mention(re.sub(r"(?<!\S)#.*", "", text))
        elif is_exported and word in self._shell:
            self._set(word, self._shell[word], command, is_exported=True, lasts=True)
        elif is_exported and re.fullmatch(NAME, word):
            self._exported.add(word)
        elif is_exported:
            self._mention_expansion(word)

    def _set(
        self, name: str, value: str, command: Command, *, is_exported: bool, lasts: bool
    ) -> None:
        if command.is_in_function:
            self._in_functions.add(name)
        if command.is_conditional or name in self._in_functions:
            value = UNKNOWN
        if lasts:
            self._shell[name] = value
        if lasts and (is_exported or self._exports_all):
            self._exported.add(name)
        if is_exported or name in self._exported:
            self._given[name] = value
            if len(self._given) > _MOST_VARIABLES:
                raise BadInput(f"sets more than {_MOST_VARIABLES:,} variables")
            if self._launched.get(name, value) != value:
                self._unread[name] = "the script runs programs with several values of that"

    def _value_of(self, name: str) -> str | None:
        return self._shell.get(name, UNKNOWN if self._has_sourced else None)

    def _mention(self, text: str) -> None:
        words = set(re.split(r"""[\s"'()]+""", text))
        for name in _MENTION.findall(text):
            if f"{name}={self._given.get(name)}" not in words:  # or it says the same again
                self._unread[name] = _NOT_PLAIN

    def _mention_expansion(self, word: str) -> None:
        """As in `export $(cat .env)`, where even the names come from elsewhere."""
        if source := re.search(rf"(?:\$\(|`)(?P<program>\w*)|\$\{{?(?P<name>{NAME})", word):
            name = f"${source['name']}" if source["name"] else f"$({source['program']} ...)"
            self._unread[name] = _NOT_KNOWN

    def _skip_file(self, word: str) -> None:
        name = word.strip("\"'").rpartition("/")[2]
        is_plain = re.fullmatch(r"[\w.${}-]{1,80}", name)
        self._unread[name if is_plain else "another file"] = "what it sets is not in this file"
