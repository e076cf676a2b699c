import random
from itertools import combinations

import pytest

from pytest_cudarepro._bisect.search import fewest, neighbours

NAMES = [f"V{number}" for number in range(40)]


def search(rule):
    tried = set()

    def flips(names):
        tried.add(frozenset(names))
        return rule(set(names))

    return set(fewest(NAMES, flips)), len(tried)


def test_any_two_among_forty_take_few_trials():
    for pair in map(set, combinations(NAMES, 2)):
        found, trials = search(pair.issubset)
        assert found == pair and trials <= 18


def test_one_that_is_enough_alone_is_preferred_to_two():
    assert search(lambda names: {"V1", "V2"} <= names or "V30" in names)[0] == {"V30"}


@pytest.mark.parametrize("seed", range(100))
def test_trials_that_fail_in_another_way_are_stepped_over(seed):
    cause, one, other = random.Random(seed).sample(NAMES, 3)

    def rule(names):
        return None if (one in names) != (other in names) else cause in names

    assert search(rule)[0] == {cause}


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ("ny", ("0", "1", [])),
        ("nnnnnyy", ("4", "5", [])),
        ("nn??nyy", ("4", "5", [])),
        ("nn??yyy", ("1", "4", ["2", "3"])),
    ],
)
def test_neighbours(answers, expected):
    releases = list(map(str, range(len(answers))))
    meaning = {"n": False, "y": True, "?": None}
    assert neighbours(releases, lambda release: meaning[answers[int(release)]]) == expected
