import re

import pytest

from pytest_cudarepro._diagnosis.patterns.row import Message, Source, rows
from pytest_cudarepro._diagnosis.signatures import PATTERNS, matching_rows, normalised, read_line
from pytest_cudarepro._facts.kinds import Kind

GROUPS = {"rank", "local", "task", "absent", "signal", "pid", "code"}


@pytest.mark.parametrize("row", PATTERNS, ids=lambda row: row.keyword)
def test_the_example_is_read_as_its_row_says(row):
    matches = [match for found, match in matching_rows(normalised(row.example)) if found is row]
    assert matches, f"{row.pattern!r} does not match {row.example!r}"
    kind = row.kind
    if row.codes:
        kind = row.codes[int(matches[0]["code"])]
    reading = read_line(row.example)
    assert (reading.kind, reading.source) == (kind, row.source)


def test_every_kind_that_is_printed_has_a_row():
    printed = {row.kind for row in PATTERNS if row.source is not Source.HARMLESS}
    assert set(Kind) - printed == {Kind.WRONG_RESULT, Kind.RACE}


@pytest.mark.parametrize(
    ("pattern", "keyword"),
    [
        (r"call to (?:something|(?:nested|other)) failed", "failed"),
        (r"ranks? [abcdefgh]+ \bdied", "rank"),
        (r"\(exitcode: \d{1,2}\) of", "exitcode"),
    ],
)
def test_the_keyword_is_in_every_match(pattern, keyword):
    (row,) = rows(None, Message(pattern, example=""))
    assert row.keyword == keyword


def test_every_row_can_be_found_by_its_keyword():
    for row in PATTERNS:
        outside, count = re.sub(r"\\.|\[(?:\\.|[^]])*\]", "", row.pattern), 1
        while count:
            outside, count = re.subn(r"\([^()]*\)", "", outside)
        assert "|" not in outside and outside == outside.lower(), row.pattern
        assert len(row.keyword) >= 3 and set(row.regex.groupindex) <= GROUPS, row.pattern
