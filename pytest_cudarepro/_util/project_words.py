"""The words in a project's own code, which tell the variables that it reads."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._util.namespaces import namespaces_of_the_project

# A comment or a docstring may show a command with its secrets, and is no part of the code.
_PROSE = re.compile(r'(?s:""".*?""")|(?<!\S)#.*')


def project_words(test_files: Iterable[Path]) -> set[str]:
    """The words of these files, and of each module of the project that has been imported."""
    files = set(test_files)
    for namespace in namespaces_of_the_project():
        file = Path(namespace["__file__"])
        if file.is_absolute() and file.suffix == ".py":
            files.add(file)
    words: set[str] = set()
    for file in files:
        with suppress(OSError):
            text = _PROSE.sub("", file.read_text(encoding="utf-8", errors="replace"))
            words.update(re.findall(r"\w+", text), re.findall(r"[\w.-]+", text))
    return words
