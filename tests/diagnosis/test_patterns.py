import re

import pytest

from pytest_cudarepro._diagnosis.patterns.row import MessagePattern
from pytest_cudarepro._diagnosis.signatures import PATTERNS

GROUPS = {"rank", "local", "task", "absent", "signal", "pid", "code"}


@pytest.mark.parametrize(
    ("pattern", "keyword"),
    [
        (r"call to (?:something|(?:nested|other)) failed", "failed"),
        (r"ranks? [abcdefgh]+ \bdied", "rank"),
        (r"\(exitcode: \d{1,2}\) of", "exitcode"),
    ],
)
def test_the_keyword_is_in_every_match(pattern, keyword):
    assert MessagePattern(pattern, None).keyword == keyword


def test_every_row_can_be_found_by_its_keyword():
    for row in PATTERNS:
        outside, count = re.sub(r"\\.|\[(?:\\.|[^]])*\]", "", row.pattern), 1
        while count:
            outside, count = re.subn(r"\([^()]*\)", "", outside)
        assert "|" not in outside and outside == outside.lower(), row.pattern
        assert len(row.keyword) >= 3 and set(row.regex.groupindex) <= GROUPS, row.pattern
