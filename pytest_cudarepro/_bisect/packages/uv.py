"""Fetching releases with uv."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from pytest_cudarepro._bisect.packages.installer import run
from pytest_cudarepro._util.errors import BadInput

_INDEX_KEYS = {"index", "index-url", "extra-index-url", "no-index", "find-links"}
_INDEX_VARIABLES = (
    "UV_DEFAULT_INDEX",
    "UV_EXTRA_INDEX_URL",
    "UV_FIND_LINKS",
    "UV_INDEX",
    "UV_INDEX_URL",
)
_OF_ONE_RUN = ("UV_RUN_RECURSION_DEPTH",)
_PLANNED = re.compile(r"(?m)^ \+ (\S+)==(\S+)")


class Uv:
    name = "uv"

    def __init__(self) -> None:
        # `uv run` says in this variable where it is.
        beside_python = shutil.which("uv", path=Path(sys.executable).parent)
        self._program = os.environ.get("UV") or shutil.which("uv") or beside_python

    @property
    def settings(self) -> str:
        variables = [
            (name, value)
            for name, value in sorted(os.environ.items())
            if name.startswith("UV_") and name not in _OF_ONE_RUN
        ]
        return repr((variables, self._tables))

    @property
    def has_index_settings(self) -> bool:
        return any(map(os.environ.get, _INDEX_VARIABLES)) or any(
            _INDEX_KEYS.intersection([*table, *table.get("pip", {})])
            for table in self._tables.values()
        )

    def releases(self, package: str, low: Version, high: Version) -> set[Version]:
        """uv has no command that lists them, so it is asked for one more until it has none.

        Its refusal then names those that are yanked, or that are for another Python.
        """
        named = re.compile(rf"(?:\b{re.escape(package)}|(?<=\d),)[<>=]=?(\d[\w.!+]*\w|\d)")
        found: set[Version] = set()
        while True:
            others = "".join(f",!={version}" for version in sorted(found))
            with tempfile.TemporaryDirectory() as empty:
                options = "--dry-run", "--no-deps", "--prerelease=allow", f"--target={empty}"
                result = self._install([f"{package}>={low},<={high}{others}"], *options)
            said = " ".join(result.stderr.split())  # it may wrap its lines
            if result.returncode and "No solution found" not in said:
                raise BadInput(f"uv could not read your index; try `uv pip install {package}`")
            if re.search(r"not found in the|no versions of \S+ and", said):
                return found
            new = set()
            for text in named.findall(said):
                with suppress(InvalidVersion):
                    new.add(Version(Version(text).public))
            new = {version for version in new - found if low <= version <= high}
            if result.returncode:  # the ends are in the question, which a refusal repeats
                new -= {low, high}
            if not new:
                return found
            found |= new

    def plan(self, requirements: Sequence[str]) -> dict[str, str] | None:
        # A source does not hold for a dependency's dependency, so its index must be asked first.
        first = [index["url"] for index in self._indexes_of_sources]
        environ = {**os.environ, "UV_INDEX": " ".join([*first, os.environ.get("UV_INDEX", "")])}
        # A dry run changes nothing, but uv would refuse one for a distribution's own Python.
        options = "--dry-run", "--break-system-packages"
        result = self._install(requirements, *options, environ=environ if first else None)
        return None if result.returncode else dict(_PLANNED.findall(result.stderr))

    def install(self, pins: Sequence[str], folder: Path) -> bool:
        return self._install(pins, "--no-deps", f"--target={folder}").returncode == 0

    def _install(
        self, requirements: Sequence[str], *options: str, environ: dict[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        if self._program is None:
            raise BadInput("uv is not on the PATH; put it there, or give --installer pip")
        command = [self._program, "pip", "install", "--color=never", f"--python={sys.executable}"]
        with tempfile.TemporaryDirectory() as folder:
            project = Path(folder, "pyproject.toml")
            project.write_text(self._project(requirements), encoding="utf-8")
            return run([*command, *options, "-r", str(project)], environ)

    def _project(self, requirements: Sequence[str]) -> str:
        """A project that needs these, and that ties packages to indexes as the user's own does.

        `uv pip install NAME` ignores `tool.uv.sources`, and would ask the public index.
        """
        project = {"name": "cudarepro-trial", "version": "0", "dependencies": list(requirements)}
        tool = {"uv": {"sources": self._sources, "index": self._indexes_of_sources}}
        return f"project = {_as_toml(project)}\ntool = {_as_toml(tool)}\n"

    @cached_property
    def _sources(self) -> dict[str, list[dict[str, str]]]:
        """The packages that the user's project ties to an index."""
        sources: dict[str, list[dict[str, str]]] = {}
        for table in self._tables.values():
            for package, source in table.get("sources", {}).items():
                choices = source if isinstance(source, list) else [source]
                choices = [choice for choice in choices if "index" in choice]
                if any("extra" in choice or "group" in choice for choice in choices):
                    # Nothing records which extra is installed, and each index is the project's.
                    choices = [{"index": choices[0]["index"]}]
                if choices:
                    sources.setdefault(canonicalize_name(package), choices)
        return sources

    @cached_property
    def _indexes_of_sources(self) -> list[dict[str, Any]]:
        names = {choice["index"] for choices in self._sources.values() for choice in choices}
        indexes: dict[str, dict[str, Any]] = {}
        for path, table in self._tables.items():
            for index in table.get("index", []):
                if index.get("name") in names and (url := index.get("url")):
                    url = url if "://" in url else (path.parent / url).as_uri()
                    indexes.setdefault(index["name"], index | {"url": url, "explicit": True})
        return list(indexes.values())

    @cached_property
    def _tables(self) -> dict[Path, dict[str, Any]]:
        """The settings in each file that uv may read, with the nearest first."""
        folders = [Path.cwd(), *Path.cwd().parents]
        paths = [folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")]
        homes = [os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")]
        homes += [*os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":"), "/etc"]
        paths += [Path(home, "uv", "uv.toml") for home in homes]
        if chosen := os.environ.get("UV_CONFIG_FILE"):
            paths.insert(0, Path(chosen).absolute())
        tables = {}
        for path in filter(os.path.isfile, paths):
            try:  # on Python 3.10 this needs tomli, which pytest brings
                table = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
            except (msgspec.DecodeError, UnicodeError):
                raise BadInput(f"{path} may name your index, but is not valid TOML") from None
            is_a_project = path.name == "pyproject.toml"
            tables[path] = table.get("tool", {}).get("uv", {}) if is_a_project else table
        return tables


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = [f"{_as_toml(key)} = {_as_toml(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
