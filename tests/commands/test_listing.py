import json
import shutil

from harness import ROOT
from machines import EIGHT_H100, ONE_4090, simulate


def listed(project, *args, env=None):
    result = project.cli("list", "--json", *args, env=env)
    assert result.returncode == 0, result.stderr
    return {entry["name"]: entry for entry in json.loads(result.stdout)}


def test_one_entry_for_each_bug(project):
    entries = listed(project)
    assert len(entries) >= 35
    gather = entries["pytorch#74809"]
    assert [(run["torch"][:4], run["verdicts"]) for run in gather["runs"]][:2] == [
        ("2.7.", {"test_strided_input": "reproduced"}),
        ("2.13", {"test_strided_input": "fixed"}),
    ]
    assert (gather["needs"], gather["cause"]) == ("CPU, 2 gloo ranks", "confirmed")
    assert len(entries["slime#1297"]["tests"]) == 2
    assert (gather["never_run"], entries["verl#1049"]["never_run"]) == (False, True)


def test_rebuilt_patterns_are_counted_apart(project):
    for number, flags in enumerate([[False], [True], [True, False], [True, True]]):
        tests = (
            f"@pytest.mark.repro('u{number}', expect='hang', rebuilt={flag})\ndef test_{n}(): pass\n"
            for n, flag in enumerate(flags)
        )
        project.write("".join(tests), f"repros/a/test_{number}.py", "")
    assert [entry["rebuilt"] for entry in listed(project).values()] == [False, True, False, True]
    project.cli("list", "--html=page.html")
    pages = [project.cli("list", *options).stdout for options in ([], ["--markdown"])]
    for page in [*pages, (project.folder / "page.html").read_text()]:
        assert "4 bugs: 2 regression tests (2 never run) and 2 rebuilt patterns (2 never" in page


def test_filters(project):
    assert set(listed(project, "--project=slime", "--kind=invalid-argument")) == {"slime#1081"}
    machines = ([], ONE_4090, EIGHT_H100)
    none, one, eight = (
        set(listed(project, "--runs-here", env=simulate(project, gpus))) for gpus in machines
    )
    assert "pytorch#192920" in none and none < one < eight
    assert "pytorch#142228" in one - none and "sglang#6246" in eight - one
    assert project.cli("list", "--project=nope").returncode == 2


def test_a_bad_record_or_file_hides_nothing_else(project):
    shutil.copytree(ROOT / "repros", project.folder / "repros")
    whole = listed(project)
    project.write("{", "repros/records/corrupt.json").write(
        '{"format": 9}', "repros/records/newer.json"
    )
    project.write('{"versions": {}, "inventory": {"gpus": [1]}}', "repros/records/odd.json")
    project.write("def (", "repros/pytorch/test_1_broken.py")
    assert listed(project) == whole
    warnings = project.cli("list").stderr
    for text in (
        "corrupt.json is not valid JSON",
        "newer.json has format 9",
        "odd.json has",
        "test_1_broken.py",
    ):
        assert text in warnings


def test_a_verdict_of_another_kind_is_not_passed_off_as_this_tests(project):
    repro = "@pytest.mark.repro('u', expect='{}')\ndef test_it(): assert False\n"
    project.write(repro.format("wrong-result"), "repros/a/test_1.py")
    (project.folder / "repros/records").mkdir()
    project.run("repros", "--repro-record=repros/records/run.json")
    for kind, is_earlier in [("wrong-result", False), ("race", True)]:
        project.write(repro.format(kind), "repros/a/test_1.py")
        [[run]] = [entry["runs"] for entry in listed(project).values()]
        assert (run["verdicts"], run["earlier_form"]) == ({"test_it": "reproduced"}, is_earlier)
        project.cli("list", "--html=page.html")
        pages = project.cli("list", "--markdown").stdout, (project.folder / "page.html").read_text()
        assert ["by an earlier form" in page for page in pages] == [is_earlier] * 2
