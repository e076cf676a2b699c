import pytest
from harness import Project, give_children_default_signals

LONGEST_FILES = [
    "repository/test_docs.py",
    "repository/test_catalogue.py",
    "acceptance/test_captures.py",
    "acceptance/test_ray.py",
    "acceptance/test_one_diagnosis.py",
    "acceptance/test_adoption.py",
    "acceptance/test_adopted_spawn.py",
    "commands/test_export.py",
    "repository/test_install.py",
    "commands/test_bisect.py",
]
"""The slow run starts with these, so that no worker is left alone with one at the end."""


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=16, help="how many faults the storm injects.")
    parser.addoption("--modules", type=int, default=4, help="how many to compare with torchrun.")
    parser.addoption("--classes", type=int, default=4, help="how many to compare with PyTorch.")
    parser.addoption("--exports", type=int, default=1, help="how many CPU repros to export.")
    parser.addoption("--storm-seed", type=int, default=0, help="what chooses all of those.")


def pytest_configure(config):
    config.addinivalue_line("markers", "source: see `source` in tests/support/harness.py.")
    give_children_default_signals()


def pytest_collection_modifyitems(config, items):
    paths = [config.rootpath / "tests" / name for name in LONGEST_FILES]
    places = {path: place for place, path in enumerate(paths)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """For a run that several tests examine."""
    return lambda: Project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def shared_run(request, new_project):
    """One pytest run of the sources of this file's selected tests, each in a package of its own."""
    items = (item for item in request.session.items if item.path == request.path)
    marks = filter(None, (item.get_closest_marker("source") for item in items))
    folders = {args: f"case{n:02}" for n, args in enumerate(dict.fromkeys(m.args for m in marks))}
    project = new_project()
    for (text, name, prelude, others), folder in folders.items():
        project.write("", f"{folder}/__init__.py", "").write(text, f"{folder}/{name}", prelude)
        for other, other_text in others:
            project.write(other_text, f"{folder}/{other}.py")
        project.write("def test_that_ends_a_series(): pass", f"{folder}_end/test_{folder}.py", "")
    run = project.run(env=getattr(request.module, "ENV_OF_SHARED_RUN", None))
    return {args: run.part(folder) for args, folder in folders.items()}


@pytest.fixture
def run(request, shared_run):
    """What came of the test's `source`."""
    return shared_run[request.node.get_closest_marker("source").args]
