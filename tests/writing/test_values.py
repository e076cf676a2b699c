import enum
import math
from collections import namedtuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_cudarepro._writing.values import NotALiteral, as_code


@pytest.mark.parametrize(
    ("value", "code"),
    [
        ("plain", '"plain"'),
        ("it's", '"it\'s"'),
        ('a "word"', "'a \"word\"'"),
        (r"\d+ rows", r'r"\d+ rows"'),
        ("ends in \\", r'"ends in \\"'),
        ("\\d\nimport os", r'"\\d\nimport os"'),
        ("\u202egnp", r'"\u202egnp"'),
        (-math.inf, 'float("-inf")'),
        (math.nan, 'float("nan")'),
        ((1,), "(1,)"),
        (set(), "set()"),
        ({"a": [None, (True, b"x", 0.5)]}, "{\"a\": [None, (True, b'x', 0.5)]}"),
        (range(3), "range(0, 3)"),
    ],
)
def test_how_a_value_is_written(value, code):
    assert as_code(value) == code


TEXTS = st.text() | st.text("\"'\\\n\r\0 r\ud800\U0001f600")
ATOMS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary() | TEXTS


def containers_of(members):
    lists = st.lists(members, max_size=3)
    return lists | lists.map(tuple) | st.sets(ATOMS) | st.dictionaries(ATOMS, members, max_size=3)


@given(st.recursive(ATOMS, containers_of, max_leaves=5))
def test_the_code_is_one_line_that_gives_the_value_back(value):
    code = as_code(value)
    assert code.isprintable()
    assert eval(code) == value


@pytest.mark.parametrize(
    "value",
    [object(), enum.IntEnum("Size", "SMALL").SMALL, namedtuple("Pair", "a b")(1, 2), [1j]],
    ids=["object", "enum", "named tuple", "member"],
)
def test_another_type_is_refused(value):
    with pytest.raises(NotALiteral):
        as_code(value)
