"""Two indexes hold different packages of one name, and only the user's own may be asked."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from wheels import install, write_index, write_wheel

from pytest_cudarepro._bisect.packages.choice import installer_for
from pytest_cudarepro._bisect.packages.overlay import OverlayCache
from pytest_cudarepro._util.errors import BadInput

HAS_UV = shutil.which("uv") or shutil.which("uv", path=Path(sys.executable).parent)
ENDS = Version("1.0"), Version("1.4")


@pytest.fixture
def indexes(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for version in ("1.0", "1.1", "1.2", "1.3", "1.4rc1", "1.4"):
        write_wheel(tmp_path / "private", "widgets", version, "ours", ["gears"])
    write_wheel(tmp_path / "private", "cogs", "1.0", "ours")
    for name, version in [("widgets", "1.2"), ("widgets", "1.2.5"), ("cogs", "9.0")]:
        write_wheel(tmp_path / "public", name, version, "a stranger's")
    for index in ("private", "public"):
        write_wheel(tmp_path / index, "gears", "1.0", "", ["cogs"])
    return {
        "private": write_index(tmp_path / "private", yanked=["1.1", "1.2", "1.3"]),
        "public": write_index(tmp_path / "public"),
    }


def installed_by(installer, folder, monkeypatch):
    install(folder / "private/widgets/widgets-1.0-py3-none-any.whl", folder / "site", installer)
    monkeypatch.syspath_prepend(folder / "site")


def assert_only_the_private_index_is_used(installer):
    releases = installer.releases("widgets", *ENDS)
    assert list(map(str, sorted(releases))) == ["1.0", "1.1", "1.2", "1.3", "1.4rc1", "1.4"]
    folder = OverlayCache("widgets", installer).of("1.2").folder
    assert (folder / "widgets.py").read_text() == (folder / "cogs.py").read_text() == "ours"


@pytest.mark.slow
@pytest.mark.skipif(not HAS_UV, reason="needs uv")
@pytest.mark.parametrize(
    ("where", "text"),
    [
        ("uv.toml", '[[index]]\nurl = "{private}"\ndefault = true'),
        ("uv/uv.toml", '[pip]\nindex-url = "{private}"'),
        ("UV_DEFAULT_INDEX", "ours={private}"),
        ("pyproject.toml", '[tool.uv]\nindex = [{{url = "{private}"}}, {{url = "{public}", default = true}}]'),
        (
            "pyproject.toml",
            '[tool.uv]\nindex = [{{name = "ours", url = "private", explicit = true}}, {{url = "{public}", default = true}}]\n'
            'sources = {{widgets = {{index = "ours"}}, cogs = [{{index = "ours", marker = "os_name == \'posix\'"}}]}}',
        ),
    ],
    ids=["project", "user", "variable", "first", "sources"],
)  # fmt: skip
def test_each_place_in_which_uv_is_given_an_index(indexes, tmp_path, monkeypatch, where, text):
    monkeypatch.setenv("PIP_INDEX_URL", indexes["public"])
    installed_by("uv", tmp_path, monkeypatch)
    if where.isupper():
        monkeypatch.setenv(where, text.format(**indexes))
    else:
        (tmp_path / where).parent.mkdir(exist_ok=True)
        (tmp_path / where).write_text(text.format(**indexes))
    installer = installer_for("widgets", None)
    assert installer.has_index_settings
    assert_only_the_private_index_is_used(installer)


@pytest.mark.slow
def test_what_pip_has_installed_comes_from_pips_index(indexes, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", indexes["private"])
    monkeypatch.setenv("UV_DEFAULT_INDEX", indexes["public"])
    (tmp_path / "own/pytest_cudarepro-0.dist-info").mkdir(parents=True)
    (tmp_path / "own/pytest_cudarepro-0.dist-info/INSTALLER").write_text("pip")
    monkeypatch.syspath_prepend(tmp_path / "own")
    with pytest.raises(BadInput, match="pip and uv do not use the same index"):
        installer_for("widgets", None)
    installed_by("pip", tmp_path, monkeypatch)
    assert_only_the_private_index_is_used(installer_for("widgets", None))


@pytest.mark.slow
def test_an_index_that_only_uv_knows_is_not_passed_over(indexes, monkeypatch):
    monkeypatch.setenv("UV_INDEX", indexes["private"])
    assert installer_for("widgets", None).name == "uv"


def test_no_index_is_guessed_for_another_installer(indexes, tmp_path, monkeypatch):
    installed_by("Poetry 2.1.3", tmp_path, monkeypatch)
    with pytest.raises(BadInput, match=r"your installer is Poetry 2\.1\.3.*--installer pip"):
        installer_for("widgets", None)
    assert installer_for("widgets", "pip").name == "pip"
