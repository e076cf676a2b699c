import ast

import pytest

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._writing.repro_file import CONTROL, Marker, ReproFile, ReproTest, repro_marker


def with_marker(marker, **fields):
    test = ReproTest(name="test_it", marker=marker, fixture="", body=["pass"])
    return ReproFile(docstring="It.", markers=[Marker("sanitize")], tests=[test], **fields).render()


def test_the_layout():
    file = ReproFile(
        docstring="It hangs.\n\nCause: unknown.",
        imports=frozenset(["import torch.distributed as dist", "import torch"]),
        comment="Two\nlines.",
        markers=[Marker("ranks", (2,)).with_variables({"A": "b"}), Marker("sanitize")],
        tests=[
            ReproTest(
                name="test_trigger",
                marker=repro_marker("url", Kind.HANG, r"\d+"),
                fixture="process_group",
                body=["if True:", "    dist.barrier()"],
                comment="A guess.",
            ),
            ReproTest(name="test_control", marker=CONTROL, fixture="", body=["pass"]),
        ],
    )
    expected = r'''"""It hangs.

Cause: unknown.
"""

import pytest
import torch
import torch.distributed as dist

# Two
# lines.
pytestmark = [
    pytest.mark.ranks(2, env={"A": "b"}),
    pytest.mark.sanitize(),
]


# A guess.
@pytest.mark.repro("url", expect="hang", match=r"\d+", cause="hypothesis")
def test_trigger(process_group):
    if True:
        dist.barrier()


@pytest.mark.control
def test_control():
    pass
'''
    assert file.render() == expected


@pytest.mark.parametrize(
    ("length_of_url", "is_to_be_edited", "lines"),
    [(43, False, 1), (44, False, 3), (59, False, 3), (60, False, 5), (1, True, 5)],
)
def test_a_long_marker_is_broken(length_of_url, is_to_be_edited, lines):
    marker = repro_marker("u" * length_of_url, Kind.HANG, None)
    text = with_marker(marker, is_to_be_edited=is_to_be_edited)
    [decorator] = ast.parse(text).body[-1].decorator_list
    assert decorator.end_lineno - decorator.lineno + 1 == lines
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize(
    "text",
    [
        '"""\nimport os\n"""',
        '""""" five quotes, and one at the end"',
        "ends in \\",
        '\\"""; import os; """',
        "\\d\nimport os",
        "a\rimport os\x0cimport os\u2028import os",
        "\n# coding: rot13",
        "{{ 7 * 7 }} {% raw %} {0} %s \\N{x}",
        "null \0, half a pair \ud800, a face \U0001f600",
    ],
    ids=ascii,
)
def test_text_stays_text(text):
    test = ReproTest(
        name="test_it",
        marker=repro_marker(text, Kind.HANG, text),
        fixture="",
        body=["pass"],
        comment=text,
    )
    marker = Marker("cuda_isolated").with_variables({text: text})
    file = ReproFile(docstring=text, comment=text, markers=[marker], tests=[test])

    docstring, _, pytestmark, function = ast.parse(file.render().encode()).body
    [env] = pytestmark.value.keywords
    [repro] = function.decorator_list
    assert ast.literal_eval(env.value) == {text: text}
    assert (repro.args[0].value, repro.keywords[1].value.value) == (text, text)
    if text.replace("\n", "").isprintable():
        assert docstring.value.value == text + "\n"
