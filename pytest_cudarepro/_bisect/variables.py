"""Reading the variables of a launch script, the output of `env`, a `.env` file or a capture."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from pytest_cudarepro._bisect.launch_script import LaunchScript
from pytest_cudarepro._bisect.shell import NAME, commands
from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture.analysis import analyse
from pytest_cudarepro._logs.errors import LogErrors
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks

_MOST_KIB = 512
_LISTED_VARIABLE = re.compile(rf"\s*(?P<name>{NAME})[ \t]*=(?P<value>.*)")
_SHELL_IN_A_LIST = ("export ", "declare ", "typeset ", "unset ", ". ")
_SUFFIXES_OF_A_SCRIPT = (".sh", ".bash", ".sbatch", ".slurm")
_LAUNCHER = r"(?:torchrun|python[\d.]*|srun|mpirun|deepspeed|accelerate|ray|env|bash|\./\S+)"
_LINES_OF_A_SCRIPT = [
    r"(?:set -\w+|#SBATCH|if|for|while|case|function|source|cd|\[+) ",
    rf"{NAME}=\((?:.*\))?$",  # An array.
    rf"{NAME} ?\(\)",  # A function.
    rf"(?:{NAME}=\S* ){{0,99}}{_LAUNCHER} ",
]
_SIGN_OF_A_SCRIPT = re.compile(rf"(?m)\A#!| \\$|^[ \t]{{0,80}}(?:{'|'.join(_LINES_OF_A_SCRIPT)})")
# `env` prints these over several lines, of which some look like assignments.
_PEM_KEY = re.compile(r"-----BEGIN [^\n]*\n(?:[\w+/=]+\n)*")
_EXPORTED_FUNCTION = re.compile(r"(?m)^BASH_FUNC_.*\n(?:[ \t].*\n)*")


@dataclass(kw_only=True)
class FoundVariables:
    """The variables that a file or a capture gives a job."""

    values: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each variable or file that could not be read."""
    notes: list[str] = field(default_factory=list)


def read(path: Path) -> FoundVariables:
    if path.is_dir():
        return _of_capture(path)
    try:
        return _of_file(path)
    except BadInput as error:
        raise BadInput(f"{path} {error}") from None


def _of_file(path: Path) -> FoundVariables:
    text = _text_of(path)
    if path.suffix.lower() in _SUFFIXES_OF_A_SCRIPT or _SIGN_OF_A_SCRIPT.search(text):
        # A file that runs nothing is a list of variables, exported or not.
        script = LaunchScript(exports_all=_runs_nothing(text))
        script.read(text)
    else:
        # Line by line, so that an odd quote in one value does not swallow the next.
        script = LaunchScript(exports_all=True)
        for line in text.split("\n"):
            script.read(_as_shell(line))
    values, left_out = script.result()
    return FoundVariables(values=values, left_out=left_out)


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(_MOST_KIB * 1024 + 1)
    if len(content) > _MOST_KIB * 1024:
        raise BadInput(f"is too large: the limit is {_MOST_KIB} KiB")
    text, _encoding = webencodings.decode(content, "utf-8")
    text = re.sub(r"\r\n?|\0", "\n", text)  # `env -0` and /proc/PID/environ end lines with NUL.
    text = _EXPORTED_FUNCTION.sub("", text)
    # As a command's output, the key's value counts as not known.
    return _PEM_KEY.sub("$(a key)\n", text)


def _runs_nothing(text: str) -> bool:
    for command in commands(text):
        is_an_export = command.words[:1] == ["export"]
        if not is_an_export and not all(_LISTED_VARIABLE.match(word) for word in command.words):
            return False
    return True


def _as_shell(line: str) -> str:
    """One line of a list of variables, as the shell would have to be given it.

    `env` prints a value as it is, and a `.env` file may quote it.
    """
    listed = _LISTED_VARIABLE.fullmatch(line)
    if listed is None:
        if line.lstrip().startswith(_SHELL_IN_A_LIST):
            return line
        return ""
    value = listed["value"].strip()
    if not _is_written_for_the_shell(value):
        without_comment = value.partition(" #")[0].strip()
        value = shlex.quote(without_comment)
    return f"{listed['name']}={value}"


def _is_written_for_the_shell(value: str) -> bool:
    words = next(commands(f"_={value}")).words
    if len(words) > 1:  # They may be further assignments, as in `A=1 B=2`.
        return all(re.fullmatch(r"[A-Z\d_]+=[^=]*", word) for word in words)
    # It begins with a quote, uses a variable or a command, or has a comment.
    return bool(re.search(r"""^["'`]|\$[({A-Za-z_]|\s#""", value))


def _of_capture(path: Path) -> FoundVariables:
    if not folder.host_folders(path):
        raise BadInput(f"{path} is a folder, but not one that `cudarepro capture` has written")
    capture = folder.read([path])
    values_by_name: dict[str, dict[int, str | None]] = {}
    ranks = analyse(capture, LogErrors()).world.ranks
    if not ranks:
        raise BadInput(f"{path} has recorded no rank")
    for rank, recording in ranks.items():
        for name, value in recording.process.variables.items():
            values_by_name.setdefault(name, {})[rank] = value

    found = FoundVariables(notes=list(capture.problems))
    found.notes.append("a capture has only the variables of torch, CUDA, cuBLAS, NCCL and gloo")
    for name, value_by_rank in sorted(values_by_name.items()):
        value, *other_values = set(value_by_rank.values())
        if other_values:
            found.left_out[name] = "the ranks had different values"
        elif value is None or not re.fullmatch(rf"{NAME}=[^\0]*", f"{name}={value}"):
            found.left_out[name] = "the capture hides the value"
        else:
            found.values[name] = value
            if len(value_by_rank) < len(ranks):
                owners = name_ranks(value_by_rank)
                found.notes.append(f"only {owners} had {name}; a trial gives it to all")
    return found
