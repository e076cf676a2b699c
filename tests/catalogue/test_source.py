import json
import re


def doubling(first, brackets):
    return f"A0 = {first}\n" + "".join(
        f"A{n + 1} = {brackets.format(f'A{n}')}\n" for n in range(40)
    )


BEYOND_THE_LIMIT = {
    "chain": "M = " + "1+" * 50_000 + "1",
    "shorter_chain": "M = " + "1+" * 2_400 + "1",
    "brackets": "M = " + "(" * 500 + ")" * 500,
    "repeat_count": "M = 'a{99999999999999999999}'",
    "groups": "M = '(' * 5000 + ')' * 5000",
    "tuples": doubling("(1, 1)", "({0}, {0})") + "M = A40",
    "strings": doubling("'a'", "{0} + {0}") + "M = A40",
    "marks": doubling("[]", "[{0}, {0}]") + "pytestmark = A40\nM = 'a'",
    "circle": "N = M\nM = N",
    "power": "M = 9**9**9",
    "shift": "M = 1 << 10**12",
    "product": "M = [[['a'] * 999] * 999] * 999",
    "percent": "M = '%99999999999d' % 1",
    "star": "M = '%*d' % (10**11, 1)",
    "width": "M = f'{1:99999999999}'",
    "large": "M = 'a'\n" + "#" * 300_000,
}


def test_a_file_beyond_the_limits_gets_a_warning_and_the_rest_is_listed(project):
    test = "\n@pytest.mark.repro('url', expect='crash', match=M)\ndef test_it(): pass"
    ordinary = "N = {**{'a': 1}} | {}\nM = f'{2**10 // 3:04d}|{N!r}' + 'ab' * 2 + '%d' % -1"
    for name, constants in {**BEYOND_THE_LIMIT, "ordinary": ordinary}.items():
        project.write(constants + test, f"repros/p/test_{name}.py", "")
    result = project.cli("list", "--json")
    [bug] = json.loads(result.stdout)
    assert bug["tests"][0]["match"] == "0341|{'a': 1}abab-1"
    unlisted = re.findall(r"p/test_(\w+).py cannot be listed: ", result.stderr)
    assert unlisted == sorted(BEYOND_THE_LIMIT) and len(result.stderr) < 10_000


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
