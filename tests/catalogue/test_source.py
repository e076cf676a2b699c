import json
import re

import pytest

from pytest_cudarepro._catalogue import source

CONSTANTS = """
TWO = 2
SIZE = TWO
NAME = "A"
SIZES = (SIZE, 4)
ENV = {NAME: "1", "B": None}
MORE = {**ENV, "C": "3"}
KEYWORDS = {"backend": "gloo", "env": MORE}
RANKS = pytest.mark.ranks(SIZE, env=ENV)
"""


@pytest.mark.parametrize(
    ("short", "written_out"),
    [
        ("ranks(SIZE)", "ranks(2)"),
        ("ranks(SIZES)", "ranks((2, 4))"),
        ("ranks([8, *SIZES])", "ranks([8, 2, 4])"),
        ("ranks(*[SIZE])", "ranks(2)"),
        ("ranks(3, timeout=+TWO)", "ranks(3, timeout=2)"),
        ("ranks(3, may_die={TWO})", "ranks(3, may_die=[2])"),
        ("ranks(2, rank_env={0: ENV})", "ranks(2, rank_env={0: {'A': '1', 'B': None}})"),
        ("ranks(2, env={**ENV, 'B': '2'})", "ranks(2, env={'A': '1', 'B': '2'})"),
        ("ranks(2, env={'A': '0', **ENV})", "ranks(2, env={'A': '1', 'B': None})"),
        ("ranks(2, **KEYWORDS)", "ranks(2, backend='gloo', env={'A': '1', 'B': None, 'C': '3'})"),
    ],
)
def test_constants_are_put_in_at_any_depth(tmp_path, short, written_out):
    tests = (
        f"@pytest.mark.{short}\ndef test_a(): pass\n@pytest.mark.{written_out}\ndef test_b(): pass"
    )
    (tmp_path / "test_it.py").write_text(CONSTANTS + tests)
    [file], _ = source.read_folder(tmp_path)
    assert file.tests["test_a"].rank_spec and file.tests["test_a"] == file.tests["test_b"]


@pytest.mark.parametrize(
    "tests",
    [
        "@RANKS\ndef test_it(): pass",
        "pytestmark = RANKS\ndef test_it(): pass",
        "MARKS = [RANKS]\npytestmark = [pytest.mark.slow, *MARKS, *imported]\ndef test_it(): pass",
        "@RANKS\nclass TestIt:\n  def test_it(self): pass",
        "class TestIt:\n  pytestmark = [RANKS]\n  def test_it(self): pass",
        "@mark.cudarepro_ranks(2, env=ENV)\ndef test_it(): pass",
    ],
)
def test_a_mark_may_be_a_constant_or_inherited(tmp_path, tests):
    (tmp_path / "test_it.py").write_text(CONSTANTS + tests)
    [file], _ = source.read_folder(tmp_path)
    [plan] = file.tests.values()
    assert plan.rank_spec.envs == ((("A", "1"), ("B", None)),) * 2


def doubling(first, brackets):
    return f"A0 = {first}\n" + "".join(
        f"A{n + 1} = {brackets.format(f'A{n}')}\n" for n in range(40)
    )


NO_LITERAL = "M in a marker is not made of literals"
TOO_LARGE = "its markers are too large"
REFUSED = {
    "chain": ("M = " + "1+" * 50_000 + "1", "more than 5,000 tokens"),
    "shorter_chain": ("M = " + "1+" * 2_400 + "1", f"{NO_LITERAL}|nested too deeply"),
    "brackets": ("M = " + "(" * 500 + ")" * 500, "nested"),
    "repeat_count": ("M = 'a{99999999999999999999}'", "expected a regular expression"),
    "groups": (f"M = '{'(' * 5000}{')' * 5000}'", "expected a regular expression"),
    "tuples": (doubling("(1, 1)", "({0}, {0})") + "M = A40", TOO_LARGE),
    "stars": (doubling("()", "(*{0}, *{0})") + "M = A40", TOO_LARGE),
    "dicts": (doubling("{}", "{{**{0}, **{0}}}") + "M = A40", TOO_LARGE),
    "marks": (doubling("[]", "[{0}, {0}]") + "pytestmark = A40\nM = 'a'", TOO_LARGE),
    "strings": (f"S = '{'a' * 100_000}'\nM = [{'S, ' * 1000}]", TOO_LARGE),
    "circle": ("N = M\nM = N", "the constant M refers to itself"),
    "circle_in_a_dict": ("M = {**M}", "the constant M refers to itself"),
    "circle_of_marks": ("N = [N]\npytestmark = N\nM = 'a'", "the constant N refers to itself"),
    "power": ("M = 9**9**9", NO_LITERAL),
    "call": ("M = str(1)", NO_LITERAL),
    "imported": ("from elsewhere import M", NO_LITERAL),
    "imported_dict": ("M = {**imported}", NO_LITERAL),
    "imported_list": ("M = [*imported]", NO_LITERAL),
    "large": ("M = 'a'\n" + "#" * 300_000, "at most 256 KiB"),
}


def test_a_file_that_cannot_be_read_gets_a_warning_and_the_rest_is_listed(project):
    test = "\n@pytest.mark.repro('url', expect='crash', match=M)\ndef test_it(): pass"
    for name, (constants, _) in REFUSED.items():
        project.write(constants + test, f"repros/p/test_{name}.py", "")
    project.write("M = 'a'" + test, "repros/p/test_ordinary.py", "")
    result = project.cli("list", "--json")
    [bug] = json.loads(result.stdout)
    assert [test["match"] for test in bug["tests"]] == ["a"]
    reasons = dict(re.findall(r"p/test_(\w+).py cannot be listed: (.*)", result.stderr))
    for name, (_, reason) in REFUSED.items():
        assert re.search(reason, reasons[name]), name
    assert len(result.stderr) < 10_000


def test_every_versions_marker_is_listed(project):
    source = """
        pytestmark = pytest.mark.versions(widgets=">=1")

        @pytest.mark.versions(gadgets=">=3")
        @pytest.mark.versions(widgets="<2")
        @pytest.mark.repro("url", expect="crash")
        def test_it(): pass
    """
    project.write(source, "repros/p/test_it.py", "")
    [bug] = json.loads(project.cli("list", "--json").stdout)
    assert bug["tests"][0]["versions"] == {"widgets": "<2,>=1", "gadgets": ">=3"}
