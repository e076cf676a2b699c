"""Reading the variables of a launch script, the output of `env`, a `.env` file or a capture."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

import webencodings

from pytest_cudarepro._bisect.script import Script
from pytest_cudarepro._bisect.shell import NAME, commands
from pytest_cudarepro._capture import folder
from pytest_cudarepro._capture.world import world_of
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import name_ranks

_MOST_KIB = 512
_LISTED = re.compile(rf"\s*({NAME})[ \t]*=(.*)")
_LAUNCHER = r"(?:torchrun|python[\d.]*|srun|mpirun|deepspeed|accelerate|ray|env|bash|\./\S+)"
_OF_A_SCRIPT = re.compile(
    r"(?m)\A#!| \\$|^[ \t]{0,80}(?:(?:set -\w+|#SBATCH|if|for|while|case|function|source|cd|\[+) "
    rf"|{NAME}(?:=\((?:.*\))?$| ?\(\))|(?:{NAME}=\S* ){{0,99}}{_LAUNCHER} )"
)
_KEY = re.compile(r"-----BEGIN [^\n]*\n(?:[\w+/=]+\n)*")
_FUNCTION = re.compile(r"(?m)^BASH_FUNC_.*\n(?:[ \t].*\n)*")
"""`env` prints the bodies of exported functions too."""


@dataclass
class Variables:
    values: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each variable or file that could not be read."""
    notes: list[str] = field(default_factory=list)


def read(path: Path) -> Variables:
    if path.is_dir():
        return _of_capture(path)
    try:
        return _of_file(path)
    except BadInput as error:
        raise BadInput(f"{path} {error}") from None


def _of_file(path: Path) -> Variables:
    with path.open("rb") as file:
        content = file.read(_MOST_KIB * 1024 + 1)
    if len(content) > _MOST_KIB * 1024:
        raise BadInput(f"is too large: the limit is {_MOST_KIB} KiB")
    text = re.sub(r"\r\n?|\0", "\n", webencodings.decode(content, "utf-8")[0])
    text = _KEY.sub("$(a key)\n", _FUNCTION.sub("", text))
    if path.suffix.lower() in (".sh", ".bash", ".sbatch", ".slurm") or _OF_A_SCRIPT.search(text):
        # A file that runs nothing is a list of variables, exported or not.
        runs_nothing = all(
            command.words[:1] == ["export"] or all(map(_LISTED.match, command.words))
            for command in commands(text)
        )
        script = Script(exports_all=runs_nothing)
        script.read(text)
    else:
        script = Script(exports_all=True)
        for line in text.split("\n"):
            script.read(_as_shell(line))
    return Variables(*script.result())


def _as_shell(line: str) -> str:
    """One line of a list. `env` prints a value as it is, and a `.env` file may quote it."""
    if not (listed := _LISTED.fullmatch(line)):
        is_shell = line.lstrip().startswith(("export ", "declare ", "typeset ", "unset ", ". "))
        return line if is_shell else ""
    name, rest = listed[1], listed[2].strip()
    words = next(commands(f"_={rest}")).words
    is_quoted = len(words) == 1 and re.search(r"""^["'`]|\$[({A-Za-z_]|\s#""", rest)
    is_several = len(words) > 1 and all(re.fullmatch(r"[A-Z\d_]+=[^=]*", word) for word in words)
    if is_quoted or is_several:
        return f"{name}={rest}"
    return f"{name}={shlex.quote(rest.partition(' #')[0].strip())}"


def _of_capture(path: Path) -> Variables:
    if not folder.host_folders(path):
        raise BadInput(f"{path} is a folder, but not one that `cudarepro capture` has written")
    capture = folder.read([path])
    ranks = {rank: each.process.variables for rank, each in world_of(capture).ranks.items()}
    if not ranks:
        raise BadInput(f"{path} has recorded no rank")
    found = Variables(notes=[*capture.problems])
    found.notes.append("a capture has only the variables of torch, CUDA, cuBLAS, NCCL and gloo")
    for name in sorted(set().union(*ranks.values())):
        owners = [rank for rank in ranks if name in ranks[rank]]
        value, *others = {ranks[rank][name] for rank in owners}
        if others:
            found.left_out[name] = "the ranks had different values"
        elif value is None or not re.fullmatch(rf"{NAME}=[^\0]*", f"{name}={value}"):
            found.left_out[name] = "the capture hides the value"
        else:
            found.values[name] = value
            if len(owners) < len(ranks):
                found.notes.append(f"only {name_ranks(owners)} had {name}; a trial gives it to all")
    return found
