import pytest

from pytest_cudarepro._inprocess.sanitizers import sites

SITE = (("/env/site-packages/trl/models/offloading.py", 210), ("/home/project/train.py", 14))


@pytest.mark.parametrize(
    "pattern",
    [
        "train.py",
        "./train.py",
        "trl",
        "trl/",
        "*/trl/*",
        "trl/models/off*.py",
        "/env/site-packages",
    ],
)
def test_a_pattern_names_a_file_or_a_folder(pattern):
    assert sites.is_ignored([(), SITE], ["other", pattern])


@pytest.mark.parametrize("pattern", ["rain.py", "tr", "/trl", "trl/offloading.py", "replicas"])
def test_a_part_of_a_name_is_no_match(pattern):
    assert not sites.is_ignored([SITE], [pattern])


def test_a_site_in_words():
    assert sites.in_words(SITE) == "offloading.py:210, called from train.py:14"
    assert sites.location(SITE) == "train.py:14"
