"""The versions of the software here, found without importing torch."""

from __future__ import annotations

import ast
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

_PLAIN_RELEASE = re.compile(r"v?\d+(\.\d+)*(\.\*)?")
_BUILD_NUMBER = re.compile(r"(?<=\d)-\d+$")


def release(version: str | None) -> str | None:
    """The leading numbers: `2.14.0` of `2.14.0.dev20260601+cu130`."""
    if version is None:
        return None
    numbers = re.match(r"\d+(\.\d+)*", version)
    if not numbers:
        return None
    return numbers[0]


def holds(version: str | None, specifier: str) -> bool:
    """Whether a version meets a specifier. An unknown version meets none.

    A bound that is a plain release sees only the leading numbers, so a nightly counts as its
    release. A bound such as `>=0.6.3.post1` or `<2.0rc1` sees the whole version.
    """
    numbers = release(version)
    if version is None or numbers is None:
        return False
    whole = _parse(version)
    if whole is None:
        whole = Version(numbers)
    for bound in SpecifierSet(specifier):
        if _PLAIN_RELEASE.fullmatch(bound.version):
            is_met = bound.contains(numbers)
        else:
            is_met = bound.contains(whole, prereleases=True)
        if not is_met:
            return False
    return True


def is_at_least(version: str | None, first: str) -> bool:
    """Whether `version` is `first` or a later one.

    `first` may be written as its maker prints it, such as `2.13.0+cu130` or `2.29.7-1`.
    """
    # To Python, the build number of NCCL or Linux would be a post-release.
    parsed = _parse(_BUILD_NUMBER.sub("", first))
    if parsed is None:
        return holds(version, f">={release(first)}")
    return holds(version, f">={parsed.public}")


def _parse(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


def of_distribution(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def of_linux() -> str | None:
    if sys.platform != "linux":
        return None
    return platform.release()


def of_torch_build() -> dict[str, str]:
    """The strings in `torch/version.py`. Unlike the package's metadata, they name the CUDA."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    try:
        module = ast.parse(Path(spec.origin).with_name("version.py").read_bytes())
    except OSError:
        return {}
    strings = {}
    for node in module.body:
        match node:
            case ast.Assign(targets=[ast.Name(name), *_], value=ast.Constant(str(value))):
                strings[name] = value
            case ast.AnnAssign(target=ast.Name(name), value=ast.Constant(str(value))):
                strings[name] = value
    return strings


def of_nccl(cuda: str | None, environ: Mapping[str, str]) -> str | None:
    if cuda is None:
        return None
    major = cuda.partition(".")[0]
    wheel = of_distribution(f"nvidia-nccl-cu{major}")
    if wheel and not _may_load_another_nccl(environ):
        return wheel
    # Importing torch takes seconds, so it is the last resort. Conda and source builds need it too.
    script = Path(__file__).parents[1] / "_compat/nccl_version.py"
    answer = subprocess.run([sys.executable, script], env=environ, capture_output=True, check=False)
    last_line = answer.stdout.decode(errors="replace").strip().rpartition("\n")[2]
    return release(last_line)


def _may_load_another_nccl(environ: Mapping[str, str]) -> bool:
    if "nccl" in environ.get("LD_PRELOAD", ""):
        return True
    folders = environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    return any(os.path.exists(os.path.join(folder, "libnccl.so.2")) for folder in folders)
