"""Which installer is the user's own. The other may find a stranger's package of the same name."""

from __future__ import annotations

from importlib import metadata
from importlib.util import find_spec

from pytest_cudarepro._bisect.packages.installer import Installer
from pytest_cudarepro._bisect.packages.pip import Pip
from pytest_cudarepro._bisect.packages.uv import Uv
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import one_line

_ADVICE = "give --installer pip or --installer uv, to say whose index has it"


def installer_for(package: str, asked: str | None) -> Installer:
    name = asked
    if name is None:
        name = _installer_of(package)
    if name is None:
        name = _installer_of_the_environment(package)
    if name == "pip":
        return Pip()
    if name == "uv":
        return Uv()
    raise BadInput(f"your installer is {name}, with which bisect cannot fetch {package}; {_ADVICE}")


def _installer_of_the_environment(package: str) -> str:
    """The installer for a package that is not installed.

    It is the one that has installed this plugin, unless that would pass over an index which the
    user has named to the other.
    """
    usual = _installer_of("pytest-cudarepro")
    if usual is not None and usual not in ("pip", "uv"):
        return usual
    has_pip = find_spec("pip") is not None
    prefers_uv = usual == "uv" or not has_pip
    pip_has_an_index = Pip().has_index_settings
    uv_has_an_index = Uv().has_index_settings

    if not pip_has_an_index and not uv_has_an_index:
        if prefers_uv:
            return "uv"
        return "pip"
    if uv_has_an_index and (prefers_uv or not pip_has_an_index):
        return "uv"
    if has_pip and not uv_has_an_index:
        return "pip"
    raise BadInput(
        f"pip and uv do not use the same index, and {package} is not installed; {_ADVICE}"
    )


def _installer_of(package: str) -> str | None:
    try:
        text = metadata.distribution(package).read_text("INSTALLER")
    except metadata.PackageNotFoundError:
        return None
    name = one_line(text or "", 40)
    if not name:
        return None
    return name
