"""Finding the title in a copied issue. It tends to quote the last error, yet it comes first."""

from __future__ import annotations

import re
from itertools import pairwise

from pytest_cudarepro._util.text import without_colour

_TITLE = re.compile(r"(?i)[#\s]*\[Bug\]|[^\[].* #\d+$|.* · (?:Issue|Pull Request) #\d")
_ISSUE_NUMBER = re.compile(r"#\d+")
_MOST_LINES = 300
_LONGEST_TITLE = 400


def title_lines(head: str) -> set[int]:
    """The numbers of the lines that have the title."""
    first_lines = head.split("\n", _MOST_LINES)[:_MOST_LINES]
    lines = [without_colour(line[:_LONGEST_TITLE]).strip() for line in first_lines]
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]

    titles = {number for number, line in numbered if _TITLE.match(line)}
    for (number, _), (_, next_line) in pairwise(numbered):
        if _ISSUE_NUMBER.fullmatch(next_line):
            titles.add(number)

    is_a_heading = lines[0].startswith("# ")
    stands_alone = len(lines) > 1 and lines[1] == ""
    _, _, rest = head.partition("\n")
    if is_a_heading or (stands_alone and lines[0] in rest):
        titles.add(1)
    return titles
