"""The variables that a launch script sets by plain assignments, or in Ray's runtime environment.

No control flow is followed, and no other file is opened. What rests on either is left out by name,
and so is whatever else looks like a variable but stands where it is not read.
"""

from __future__ import annotations

import json
import re
from itertools import pairwise, takewhile

from pytest_cudarepro._bisect.shell import NAME, UNKNOWN, ShellCommand, commands, expand
from pytest_cudarepro._util.errors import BadInput

_MOST_VARIABLES = 2000
_ASSIGNMENT = re.compile(
    rf"""(?P<quote>["']?)(?P<name>{NAME})(?P<appends>\+?)=(?P<value>.*)""", re.DOTALL
)
# It finds `A=` and `"A":`, but not `A=$A`, which changes nothing. A long word with no underscore
# is more likely a key than a name.
_MENTION = re.compile(
    r"(?<![\w${/+-])([A-Z][A-Z\d]{0,11}(?:_[A-Z\d_]+)?)"
    r"""(?:=(?!=|\\?["']?\$\{?\1\b)|\\?["'] ?:)"""
)
_EXPANSION = re.compile(rf"(?:\$\(|`)(?P<program>\w*)|\$\{{?(?P<name>{NAME})")
_DECLARES = ("export", "declare", "typeset", "readonly", "local")
_EXPORTS = re.compile(r"export|\w+ -\w*x")
_COMPUTES = re.compile(r"(?:for|read|let|unset|getopts|mapfile|printf -v|:|export -n) |\(\(")
_SWITCHES_ALLEXPORT = re.compile(r"set (?:.* )?(?P<sign>[-+])(?:\w*a\w*\b|\w*o allexport)")
_LAUNCHES_NOTHING = (
    *("", "[", "[[", "test"),
    *("cd", "echo", "mkdir", "pkill", "printf", "rm", "set", "sleep"),
)
_NOT_KNOWN = "only running the file would give the value"
_NOT_PLAIN = "no plain assignment sets that"


class LaunchScript:
    """A model of the shell's variables, as it would go through a script from top to bottom.

    Call `read` with the text, whole or in pieces, and then `result`. A value that cannot be known
    holds `UNKNOWN`, which passes into every value that is made from it. Each name that the job may
    get ends up either with its true value, or with a reason for leaving it out.
    """

    def __init__(self, *, exports_all: bool) -> None:
        self._exports_all = exports_all
        self._has_sourced = False
        self._in_shell: dict[str, str] = {}
        self._exported: set[str] = set()
        self._set_by_functions: set[str] = set()  # A call may set these at any later time.
        self._given_to_the_job: dict[str, str] = {}
        self._given_to_earlier_programs: dict[str, str] = {}
        self._left_out: dict[str, str] = {}  # Each name has its reason.

    def result(self) -> tuple[dict[str, str], dict[str, str]]:
        """The values, and the reason for each name that is left out."""
        values = {}
        left_out = dict(self._left_out)
        for name, value in self._given_to_the_job.items():
            if UNKNOWN in value:
                left_out[name] = _NOT_KNOWN
            elif name not in left_out:
                values[name] = value
        return values, left_out

    def read(self, text: str) -> None:
        slurm_options = re.findall(r"(?m)^#SBATCH .*", text)
        self._leave_out_mentions("\n".join(slurm_options))
        for command in commands(text):
            assignments = list(takewhile(_ASSIGNMENT.fullmatch, command.words))
            rest = command.words[len(assignments) :]
            if not rest:
                rest = [""]
            program, *arguments = rest
            # In front of a program, an assignment holds for that program only.
            for word in assignments:
                self._assign(word, command, is_exported=bool(program), lasts=not program)
            self._follow(program, arguments, command)
            self._leave_out_mentions(command.here_document)

    def _follow(self, program: str, arguments: list[str], command: ShellCommand) -> None:
        line = " ".join([program, *arguments])
        computes = _COMPUTES.match(line)
        switch = _SWITCHES_ALLEXPORT.match(line)
        if computes:
            targets = line[computes.end() :].partition(" in ")[0]
            for name in re.findall(rf"(?<![\w$-]){NAME}", targets):
                self._set(name, UNKNOWN, command, is_exported=False, lasts=True)
        elif program in _DECLARES:
            is_exported = bool(_EXPORTS.match(line))
            for word in arguments:
                self._declare(word, command, is_exported=is_exported)
        elif switch:
            self._exports_all = switch["sign"] == "-"
        elif program in ("source", ".", "eval"):
            self._follow_source(program, arguments)
        elif program not in _LAUNCHES_NOTHING:
            self._follow_launcher([program, *arguments], command)

    def _follow_source(self, program: str, arguments: list[str]) -> None:
        """Other code is run in this shell, and may change any of its variables."""
        if arguments and program != "eval":
            self._leave_out_file(arguments[0])
        else:
            self._leave_out_file(program)
        self._leave_out_mentions(" ".join([program, *arguments]))
        self._in_shell = dict.fromkeys(self._in_shell, UNKNOWN)
        self._has_sourced = True

    def _follow_launcher(self, words: list[str], command: ShellCommand) -> None:
        for previous, word in pairwise(["", *words]):
            option, value = previous, word
            if re.match(r"--[\w-]+=", word):
                option, value = word.split("=", 1)
            if option == "--runtime-env-json":
                self._read_runtime_environment(expand(value, self._value_of), command)
            elif option in ("--runtime-env", "--env-file"):
                self._leave_out_file(value)
            else:
                self._leave_out_mentions(word)
        if command.has_env:
            self._leave_out_expansion(words[0])
        self._given_to_earlier_programs |= self._given_to_the_job

    def _read_runtime_environment(self, text: str, command: ShellCommand) -> None:
        try:
            # Unlike msgspec, this accepts the control character `UNKNOWN` in a string.
            variables = json.loads(text, strict=False).get("env_vars", {}).items()
        except (ValueError, AttributeError, RecursionError):
            variables = None
        if variables is None or not all(re.fullmatch(NAME, name) for name, _ in variables):
            self._left_out["--runtime-env-json"] = _NOT_KNOWN
            self._leave_out_mentions(text)
            return
        for name, value in variables:
            self._left_out.pop(name, None)  # It was taken for a mention where the JSON was written.
            self._given_to_earlier_programs.pop(name, None)  # It overrides what `ray start` had.
            if not isinstance(value, str) or "${" in value:  # Ray fills that in.
                value = UNKNOWN
            self._set(name, value, command, is_exported=True, lasts=False)

    def _declare(self, word: str, command: ShellCommand, *, is_exported: bool) -> None:
        """Follow one argument of `export`, `declare` or the like."""
        if _ASSIGNMENT.fullmatch(word):
            self._assign(word, command, is_exported=is_exported, lasts=True)
        elif not is_exported:
            return
        elif word in self._in_shell:
            self._set(word, self._in_shell[word], command, is_exported=True, lasts=True)
        elif re.fullmatch(NAME, word):
            self._exported.add(word)
        else:
            self._leave_out_expansion(word)

    def _assign(self, word: str, command: ShellCommand, *, is_exported: bool, lasts: bool) -> None:
        parts = _ASSIGNMENT.fullmatch(word)
        assert parts is not None
        name = parts["name"]
        # `export "A=b c"` is the same as `export A="b c"`.
        value = expand(parts["quote"] + parts["value"], self._value_of)
        if parts["appends"]:
            start = self._value_of(name)
            if start is None:
                start = UNKNOWN
            value = start + value
        self._set(name, value, command, is_exported=is_exported, lasts=lasts)

        # An array, or a variable of the shell's own, may hold arguments that set other variables.
        is_an_array = parts["value"].startswith("(")
        if is_an_array or name not in self._given_to_the_job:
            without_comments = re.sub(r"(?<!\S)#.*", "", parts["value"])
            self._leave_out_mentions(without_comments)

    def _set(
        self, name: str, value: str, command: ShellCommand, *, is_exported: bool, lasts: bool
    ) -> None:
        if command.is_in_function:
            self._set_by_functions.add(name)
        if command.is_conditional or name in self._set_by_functions:
            value = UNKNOWN
        if lasts:
            self._in_shell[name] = value
            if is_exported or self._exports_all:
                self._exported.add(name)
        if not is_exported and name not in self._exported:
            return
        self._given_to_the_job[name] = value
        if len(self._given_to_the_job) > _MOST_VARIABLES:
            raise BadInput(f"sets more than {_MOST_VARIABLES:,} variables")
        if self._given_to_earlier_programs.get(name, value) != value:
            self._left_out[name] = "the script runs programs with several values of that"

    def _value_of(self, name: str) -> str | None:
        if name in self._in_shell:
            return self._in_shell[name]
        if self._has_sourced:
            return UNKNOWN
        return None

    def _leave_out_mentions(self, text: str) -> None:
        """Leave out each variable that the text seems to set in some way that is not followed."""
        words = set(re.split(r"""[\s"'()]+""", text))
        for name in _MENTION.findall(text):
            says_the_same_again = f"{name}={self._given_to_the_job.get(name)}" in words
            if not says_the_same_again:
                self._left_out[name] = _NOT_PLAIN

    def _leave_out_expansion(self, word: str) -> None:
        """Leave out a word such as `$(cat .env)`, where even the names come from elsewhere."""
        source = _EXPANSION.search(word)
        if source is None:
            return
        if source["name"]:
            self._left_out[f"${source['name']}"] = _NOT_KNOWN
        else:
            self._left_out[f"$({source['program']} ...)"] = _NOT_KNOWN

    def _leave_out_file(self, word: str) -> None:
        name = word.strip("\"'").rpartition("/")[2]
        if not re.fullmatch(r"[\w.${}-]{1,80}", name):
            name = "another file"
        self._left_out[name] = "what it sets is not in this file"
