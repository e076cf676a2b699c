"""The user's settings of uv, as far as they say where packages come from."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from packaging.utils import canonicalize_name

from pytest_cudarepro._util.errors import BadInput

_INDEX_KEYS = {"index", "index-url", "extra-index-url", "no-index", "find-links"}
_INDEX_VARIABLES = (
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_INDEX",
    "UV_INDEX_URL",
)
_VARIABLES_OF_ONE_RUN = ("UV_RUN_RECURSION_DEPTH",)


class UvSettings:
    """uv's variables, and the files that it may read from the current folder."""

    def __str__(self) -> str:
        variables = []
        for name, value in sorted(os.environ.items()):
            if name.startswith("UV_") and name not in _VARIABLES_OF_ONE_RUN:
                variables.append((name, value))
        return repr((variables, self._tables))

    @property
    def names_an_index(self) -> bool:
        if any(os.environ.get(name) for name in _INDEX_VARIABLES):
            return True
        for table in self._tables.values():
            keys = [*table, *table.get("pip", {})]
            if _INDEX_KEYS.intersection(keys):
                return True
        return False

    def project(self, requirements: Sequence[str]) -> str:
        """A `pyproject.toml` that needs these, and ties packages to indexes as the user's does.

        `uv pip install NAME` ignores `tool.uv.sources`, and would ask the public index.
        """
        project = {"name": "cudarepro-trial", "version": "0", "dependencies": list(requirements)}
        tool = {"uv": {"sources": self._sources, "index": self.indexes_of_sources}}
        return f"project = {_as_toml(project)}\ntool = {_as_toml(tool)}\n"

    @cached_property
    def indexes_of_sources(self) -> list[dict[str, Any]]:
        """The indexes to which the user's project ties a package."""
        names = set()
        for choices in self._sources.values():
            for choice in choices:
                names.add(choice["index"])
        indexes: dict[str, dict[str, Any]] = {}
        for path, table in self._tables.items():
            for index in table.get("index", []):
                url = index.get("url")
                if index.get("name") not in names or not url:
                    continue
                if "://" not in url:  # It is a folder, and our project lies elsewhere.
                    url = (path.parent / url).as_uri()
                indexes.setdefault(index["name"], index | {"url": url, "explicit": True})
        return list(indexes.values())

    @cached_property
    def _sources(self) -> dict[str, list[dict[str, str]]]:
        """The packages that the user's project ties to an index."""
        sources: dict[str, list[dict[str, str]]] = {}
        for table in self._tables.values():
            for package, source in table.get("sources", {}).items():
                choices = _choices_of_an_index(source)
                if choices:
                    sources.setdefault(canonicalize_name(package), choices)
        return sources

    @cached_property
    def _tables(self) -> dict[Path, dict[str, Any]]:
        """The settings in each file that uv may read, with the nearest first."""
        tables = {}
        for path in _possible_files():
            if not os.path.isfile(path):
                continue
            try:  # On Python 3.10 this needs tomli, which pytest brings.
                table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
            except (msgspec.DecodeError, UnicodeError):
                raise BadInput(f"{path} may name your index, but is not valid TOML") from None
            if path.name == "pyproject.toml":
                table = table.get("tool", {}).get("uv", {})
            tables[path] = table
        return tables


def _possible_files() -> list[Path]:
    paths = []
    chosen = os.environ.get("UV_CONFIG_FILE")
    if chosen:
        paths.append(Path(chosen).absolute())
    for folder in [Path.cwd(), *Path.cwd().parents]:
        paths += [folder / "uv.toml", folder / "pyproject.toml"]
    users_folder = os.environ.get("XDG_CONFIG_HOME")
    if not users_folder:
        users_folder = os.path.expanduser("~/.config")
    system_folders = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")
    for home in [users_folder, *system_folders, "/etc"]:
        paths.append(Path(home, "uv", "uv.toml"))
    return paths


def _choices_of_an_index(source: Any) -> list[dict[str, str]]:
    """The parts of an entry of `tool.uv.sources` that name an index. It may be one, or a list."""
    if not isinstance(source, list):
        source = [source]
    choices = [choice for choice in source if "index" in choice]
    if any("extra" in choice or "group" in choice for choice in choices):
        # Nothing records which extra is installed, and each index is the project's.
        return [{"index": choices[0]["index"]}]
    return choices


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = [f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
