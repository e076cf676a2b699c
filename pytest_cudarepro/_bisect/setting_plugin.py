"""The pytest plugin that checks, inside a trial, whether its setting has reached the test.

A conftest may change a variable, and a checkout may be imported in place of a release. The plugin
is given a private folder, in which it finds a `SettingQuery` and leaves its answers.
"""

from __future__ import annotations

import os
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import msgspec
import pytest

from pytest_cudarepro._bisect.cache import digest
from pytest_cudarepro._plan import options
from pytest_cudarepro._plan.names import RANK_PLUGIN
from pytest_cudarepro._util.own_files import replace_atomically

FOLDER_OPTION = "--cudarepro-trial-setting"
QUERY_FILE = "query.json"
SHADOW_FILE = "shadow"
"""It has the path of a file that is imported in place of the release, if there is one."""
SEEN_FILES = "seen-{}.json"
"""Each has a digest of each watched variable, as some process had it when the test began."""


class SettingQuery(msgspec.Struct, frozen=True, kw_only=True):
    package: str | None
    watched: list[str]


def pytest_addoption(parser: pytest.Parser) -> None:
    # Unlike a variable, an option reaches the ranks and does not reach a pytest that a test starts.
    parser.addoption(FOLDER_OPTION, type=Path, help="the folder of one trial of cudarepro bisect.")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_SettingCheck(config.getoption(FOLDER_OPTION)))


class _SettingCheck:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._query = msgspec.json.decode((folder / QUERY_FILE).read_bytes(), type=SettingQuery)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if self._query.package is None or session.config.pluginmanager.has_plugin(RANK_PLUGIN):
            return
        shadow = _shadow_of(self._query.package)
        if shadow:
            (self._folder / SHADOW_FILE).write_bytes(os.fsencode(shadow))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """This is called in each process that runs the test."""
        environ = dict(os.environ)
        if _adopts_ranks(item.config):
            environ |= _variables_of_adopted_ranks(item.config)
        seen = {name: digest(environ.get(name)) for name in self._query.watched}
        # Repeats have the same content and so share a file, which a crash must not leave half done.
        path = self._folder / SEEN_FILES.format(digest(seen))
        replace_atomically(path, msgspec.json.encode(seen))


def _adopts_ranks(config: pytest.Config) -> bool:
    try:
        return options.flag(config, "--adopt-ranks")
    except ValueError:  # Without the plugin, there is no such option.
        return False


def _variables_of_adopted_ranks(config: pytest.Config) -> dict[str, str]:
    """The variables that the plugin may set in ranks in which no hook of ours can look."""
    # Every trial starts a new Python, and few of them need these.
    from pytest_cudarepro._hardware.inventory import Gpu
    from pytest_cudarepro._hardware.versions import of_distribution
    from pytest_cudarepro._isolation.parent import environment
    from pytest_cudarepro._isolation.protocol.topology import Topology
    from pytest_cudarepro._plan.plan import RankSpec

    backend = None
    if options.flag(config, "--share-gpus"):
        backend = "nccl"
    spec = RankSpec(envs=((), ()), backend=backend, is_adopted=True)
    topology = Topology.on_this_host(ranks=2, places=1, port=0, store=Path())
    names = {
        *environment.of_rank(spec, 0, [Gpu(index=0, uuid="")], topology, {}),
        *environment.flight_recorder(Path(), of_distribution("torch") or ""),
    }
    return dict.fromkeys(names, "set by the plugin")


def _shadow_of(package: str) -> str | None:
    """The file that Python would import in place of the release that is on trial."""
    from pytest_cudarepro._bisect.packages.distributions import modules_of

    distribution = metadata.distribution(package)
    root = Path(str(distribution.locate_file(""))).resolve()
    for module in modules_of(distribution):
        spec = find_spec(module)
        if spec and spec.origin and not Path(spec.origin).resolve().is_relative_to(root):
            return spec.origin
    return None
