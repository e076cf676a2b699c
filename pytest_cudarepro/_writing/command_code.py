"""A job's command and its folder, as code that holds no secret and no path of the project."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_cudarepro._util.secrets import HIDDEN
from pytest_cudarepro._writing.addresses import slug
from pytest_cudarepro._writing.values import as_code

_ROOT = "ROOT"


@dataclass(kw_only=True)
class CommandCode:
    """The expressions that a test passes to `job.run`, with all that they need."""

    words: list[str] = field(default_factory=list)
    folder: str = ""
    imports: set[str] = field(default_factory=set)
    definitions: list[str] = field(default_factory=list)
    hidden: dict[str, str] = field(default_factory=dict)
    """Each variable that stands for a hidden value, with what that value is in words."""
    paths_of_this_machine: list[str] = field(default_factory=list)


def command_code(command: Sequence[str], *, folder: Path, test_file: Path) -> CommandCode:
    """`command` ran in `folder`, and has `HIDDEN` for each secret. Both paths are absolute."""
    project = _project_of(test_file, folder)
    code = CommandCode()
    words = [_without_our_own_folder(command[0]), *command[1:]]
    for position, word in enumerate(words):
        if HIDDEN in word:
            code.words.append(_with_a_variable(words, position, code))
        else:
            code.words.append(_with_the_root(word, project, code))

    if not folder.is_relative_to(project):
        code.folder = as_code(str(folder))
        code.paths_of_this_machine.append(str(folder))
    elif folder == project:
        code.folder = _ROOT
    else:
        code.folder = f"{_ROOT} / {as_code(str(folder.relative_to(project)))}"

    depth = len(test_file.relative_to(project).parents) - 1
    code.definitions.append(f"{_ROOT} = Path(__file__).parents[{depth}]")
    code.imports.add("from pathlib import Path")
    return code


def _project_of(test_file: Path, folder: Path) -> Path:
    """The folder that moves with the test: its repository, the job's folder, or its catalogue's."""
    for parent in test_file.parents:
        if (parent / ".git").exists():
            return parent
    if test_file.is_relative_to(folder):
        return folder
    catalogue = test_file.parents[1]
    return catalogue.parent


def _without_our_own_folder(program: str) -> str:
    """A test looks for a bare name beside its own interpreter first."""
    folder, name = os.path.split(program)
    if folder and os.path.abspath(folder) == os.path.dirname(sys.executable):
        return name
    return program


def _with_a_variable(words: Sequence[str], position: int, code: CommandCode) -> str:
    before, _, after = words[position].partition(HIDDEN)
    name = before.removesuffix("=")
    if not name and position and re.fullmatch(r"--?\w[\w.-]*", words[position - 1]):
        name = words[position - 1]

    if after:
        name, meaning = "folder", f"the folder of {after.lstrip('/')}"
    elif name:
        meaning = f"the value of {name}"
    else:
        name, meaning = f"argument_{position}", f"argument {position} of the command"
    variable = f"JOB_{slug(name).upper()}"
    while variable in code.hidden:
        variable += f"_{position}"
    code.hidden[variable] = meaning
    code.imports.add("import os")
    return _joined([before, after], f"os.environ[{as_code(variable)}]")


def _with_the_root(word: str, project: Path, code: CommandCode) -> str:
    """The project's folder may stand anywhere in a word, as in `--config=/project/a.yaml`."""
    texts = [word]
    if project.name:  # the root of the file system is a part of every path
        texts = re.split(rf"(?<![\w./-]){re.escape(str(project))}(?![\w.-])", word)
    value = word.rpartition("=")[2]
    if len(texts) == 1 and os.path.isabs(value):
        code.paths_of_this_machine.append(value)
    return _joined(texts, f"str({_ROOT})")


def _joined(texts: Sequence[str], expression: str) -> str:
    """Code for these texts, with the value of `expression` between each two."""
    terms = []
    for position, text in enumerate(texts):
        if position:
            terms.append(expression)
        if text or len(texts) == 1:
            terms.append(as_code(text))
    return " + ".join(terms)
