"""Which installer is the user's own. The other may find a stranger's package of the same name."""

from __future__ import annotations

from importlib import metadata
from importlib.util import find_spec

from pytest_cudarepro._bisect.packages.installer import Installer
from pytest_cudarepro._bisect.packages.pip import Pip
from pytest_cudarepro._bisect.packages.uv import Uv
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_ASK = "give --installer pip or --installer uv, to say whose index has it"


def installer_for(package: str, asked: str | None) -> Installer:
    own = asked or _installer_of(package) or _of_the_environment(package)
    if own == "pip":
        return Pip()
    if own == "uv":
        return Uv()
    raise BadInput(f"your installer is {own}, with which bisect cannot fetch {package}; {_ASK}")


def _of_the_environment(package: str) -> str:
    """For a package that is not installed. An index that the user has named is not passed over."""
    usual = _installer_of("pytest-cudarepro") or "pip"
    if usual not in ("pip", "uv"):
        return usual
    has_pip = find_spec("pip") is not None
    if not has_pip:
        usual = "uv"
    with_an_index = [each.name for each in (Pip(), Uv()) if each.has_index_settings]
    if not with_an_index:
        return usual
    if with_an_index == ["pip"] and has_pip:
        return "pip"
    if with_an_index == ["uv"] or (usual == "uv" and "uv" in with_an_index):
        return "uv"
    raise BadInput(f"pip and uv do not use the same index, and {package} is not installed; {_ASK}")


def _installer_of(package: str) -> str | None:
    try:
        text = metadata.distribution(package).read_text("INSTALLER")
    except metadata.PackageNotFoundError:
        return None
    return one_line(text or "", 40) or None
