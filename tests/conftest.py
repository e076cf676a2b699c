import pytest
from harness import Project


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=60, help="how many faults the storm injects.")
    parser.addoption("--storm-seed", type=int, default=0, help="the seed of the storm of faults.")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """For a run that several tests examine."""
    return lambda: Project(tmp_path_factory.mktemp("project"))
