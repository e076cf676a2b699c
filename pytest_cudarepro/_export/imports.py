"""The imports at the top of a script."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from pytest_cudarepro._writing.values import as_code


def package_of(statement: str) -> str:
    """`torch`, of `import torch.nn as nn` or of `from torch.nn import Linear`."""
    module = statement.split()[1]
    return module.partition(".")[0]


def plainly_imported(statements: Iterable[str]) -> set[str]:
    """The packages of those statements that begin with `import`."""
    return {package_of(statement) for statement in statements if statement.startswith("import ")}


def blocks(statements: Iterable[str], packages: Iterable[str], folder: Path) -> list[list[str]]:
    """The statements in their usual order, for a script that is saved in `folder`.

    The folders in which the project has any of `packages` are put on the path before the last.
    """
    future, standard, others = [], [], []
    for statement in sorted(set(statements), key=lambda line: (line.startswith("from"), line)):
        package = package_of(statement)
        if package == "__future__":
            future.append(statement)
        elif package in sys.stdlib_module_names:
            standard.append(statement)
        else:
            others.append(statement)
    paths = _path_insertions(packages, folder)
    return [block for block in (future, standard, paths, others) if block]


def _path_insertions(packages: Iterable[str], folder: Path) -> list[str]:
    """They are relative to the script, which should not tell the user's own paths."""
    statements = []
    for root in dict.fromkeys(map(_root_in_project, packages)):
        if root is not None and root != folder.resolve():
            relative = as_code(os.path.relpath(root, folder))
            statements.append(f"sys.path.insert(0, str(Path(__file__).parent / {relative}))")
    return statements


def _root_in_project(package: str) -> Path | None:
    """The folder from which pytest imports a module of the project that is not installed."""
    if package in sys.stdlib_module_names:
        return None
    for entry in map(Path, sys.path):
        if not ((entry / package).is_dir() or (entry / f"{package}.py").is_file()):
            continue
        root = entry.resolve()
        # A virtual environment may lie inside the project.
        if root.is_relative_to(Path.cwd().resolve()) and not entry.name.endswith("-packages"):
            return root
        return None
    return None
