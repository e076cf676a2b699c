import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A test whose own runs have two NCCL ranks needs a second GPU, unless ranks may share one."""
    sharing = config.getoption("cudarepro_share_gpus")
    needs = pytest.mark.gpu(compute_mode="default") if sharing else pytest.mark.gpu(2)
    for item in items:
        if item.get_closest_marker("starts_two_nccl_ranks"):
            item.add_marker(needs, append=False)


@pytest.fixture
def project(project):
    """A GPU may be lent for only minutes, so a hang must not take the default's five."""
    return project.write("[pytest]\ncudarepro_timeout = 60\n", "pytest.ini")
