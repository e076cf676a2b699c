"""The words in a project's own code, which tell the variables that it reads."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._util import places

# A comment or a docstring may show a command with its secrets, and is no part of the code.
_PROSE = re.compile(r'(?s:""".*?""")|(?<!\S)#.*')


def project_words(test_files: Iterable[Path]) -> set[str]:
    """Those of these files, and of each module of the project that has been imported."""
    files = set(test_files)
    for module in list(sys.modules.values()):
        # Asking a lazy module for an attribute can make it import others.
        with suppress(AttributeError):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            is_source = isinstance(file, str) and file.startswith("/") and file.endswith(".py")
            if is_source and places.distance_from_user(file) == places.PROJECT:
                files.add(Path(file))
    words: set[str] = set()
    for file in files:
        with suppress(OSError):
            text = _PROSE.sub("", file.read_text(encoding="utf-8", errors="replace"))
            words.update(re.findall(r"\w+", text), re.findall(r"[\w.-]+", text))
    return words
