from pathlib import Path

import pytest

from . import depth  # noqa: F401 (its profiles must be there when pytest reads its options)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Keep each backend's sweeps together, as only consecutive tests share their ranks."""
    here = Path(__file__).parent
    places = [place for place, item in enumerate(items) if item.path.is_relative_to(here)]
    ours = sorted((items[place] for place in places), key=_is_on_nccl)
    for place, item in zip(places, ours, strict=True):
        items[place] = item


def _is_on_nccl(item):
    return item.get_closest_marker("nccl") is not None
