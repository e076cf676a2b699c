"""Rates of failure, and repros that rest on other libraries."""

import json

import pytest
from harness import TWO_HASH_SEEDS, beside

COUNTING = """
def run_number(name):
    with open(name, "a") as file:
        print(os.getpid(), file=file)
    return len(Path(name).read_text().split())

def bug(**arguments):
    return pytest.mark.repro("bug", expect="wrong-result", **arguments)
"""


def test_the_marker_stops_at_the_first_failure_and_knows_libraries(project):
    source = """
@bug(repeat=9)
def test_rare(): assert run_number("rare") != 3

@bug(repeat=4, fixed_in={"packaging": "1", "mistyped": "1"})
def test_fixed(): run_number("fixed")

@bug(repeat=4)
def test_skips_later():
    if run_number("skips") == 2: pytest.skip("no more")

@bug(introduced_in={"Packaging": "9999", "misspelt": "1"})
def test_too_old(): pass

@bug(fixed_in={"mistyped": "1"})
def test_no_fix(): pass

@bug(fixed_in={"unwarned": "1"})
@pytest.mark.versions(no_such_library=">=1.3", pytest=">=8")
def test_lacking(): pass
"""
    run = project.write(COUNTING + source).run("--repro-record=run.json")
    rates = {
        name: (each.verdict, each.properties.get("cudarepro_rate"))
        for name, each in run.tests.items()
    }
    assert rates == {
        "test_rare": ("reproduced", "1/3"),
        "test_fixed": ("fixed", "0/4"),
        "test_skips_later": ("not-run", None),
        "test_too_old": ("not-reproduced", None),
        "test_no_fix": ("not-reproduced", None),
        "test_lacking": ("not-run", None),
    }
    assert len(set(project.lines("fixed"))) == 4
    output = " ".join(run.output.split())
    assert "failed 0 of 4, which rules out a rate above 53% with 95% confidence" in output
    assert "introduced only in a later version: Packaging 9999" in output
    assert "fixed in packaging 1" in output and "passes here, though no fix is known" in output
    assert "mistyped 1" not in output and "misspelt 1" not in output
    assert "pip install 'no_such_library>=1.3'" in output
    assert "names mistyped, which is not installed" in output and "unwarned" not in output
    record = json.loads((project.folder / "run.json").read_text())
    assert "packaging" in record["versions"] and "1/3" in {each["rate"] for each in record["tests"]}


@pytest.mark.slow
def test_the_option_runs_all_and_the_bug_covers_no_other_failure(project):
    source = """
@pytest.mark.cuda_isolated(reuse=True)
def test_plain(): assert run_number("plain") % 3

@pytest.mark.cuda_isolated(reuse=True)
def test_clean(): run_number("clean")

@bug(repeat=2)
def test_two_faults():
    if (number := run_number("two")) == 5: os.abort()
    assert number != 1

@pytest.mark.cuda_isolated
@pytest.mark.xfail(strict=True)
def test_strict(): assert run_number("strict") % 3

@pytest.mark.cuda_isolated
@pytest.mark.xfail(strict=True)
def test_strict_passes_then_skips():
    if run_number("then") == 2: pytest.skip("no more")

def test_unmarked(): run_number("unmarked")

@bug(hazard="it can hang the GPU")
def test_hazard(): run_number("hazard")
"""
    run = project.write(COUNTING + source).run("--repro-repeat=6", "--repro-hazards")
    assert run["test_plain"].outcome == "failed" and "failed 2 of 6" in run["test_plain"].text
    assert run["test_clean"].properties["cudarepro_rate"] == "0/6"
    assert len(set(project.lines("clean") + project.lines("plain"))) == 12
    assert (run["test_two_faults"].verdict, run["test_two_faults"].kind) == (
        "different-failure",
        "crash",
    )
    assert run["test_strict"].properties["cudarepro_rate"] == "2/6"
    assert run["test_strict"].outcome == run["test_strict_passes_then_skips"].outcome == "failed"
    assert len(set(project.lines("unmarked"))) == 6 and len(project.lines("hazard")) == 1
    assert "ran test_it.py::test_hazard only once" in run.output
    assert "test_it.py::test_plain: failed 2 of 6\n" in run.output


@pytest.mark.slow
@pytest.mark.thorough
def test_repeats_are_spread_over_hash_seeds_and_imports(project):
    project.write("""
        DRAWN = torch.rand(1).item()

        @pytest.mark.cuda_isolated
        def test_it():
            with open("draws", "a") as file:
                print(hash("text"), DRAWN, file=file)
    """)
    run = project.run("--repro-repeat=40", env=TWO_HASH_SEEDS)
    hashes, drawn = zip(*map(str.split, project.lines("draws")), strict=True)
    assert (len(hashes), len(set(hashes)), len(set(drawn))) == (40, 10, 10)
    assert "failed 0 of 40, which rules out a rate above 26%" in " ".join(run.output.split())


@pytest.mark.slow
@beside("pytest_randomly")
@pytest.mark.thorough
def test_repeats_draw_anew_beside_pytest_randomly(project):
    project.write("""
        import random

        def test_it():
            with open("draws", "a") as file:
                print(random.random(), file=file)
    """).run("--repro-repeat=3", plugins=["randomly"]).assert_all_passed(1)
    assert len(set(project.lines("draws"))) == 3
