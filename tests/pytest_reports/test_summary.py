from pytest_cudarepro._pytest_reports.facts import ReportFacts
from pytest_cudarepro._pytest_reports.summary import closing_lines


def repro(number, verdict, reason, **more):
    url = f"https://github.com/a/b/issues/{number}"
    return ReportFacts(url=url, verdict=verdict, reason=reason, **more)


def lacking(number, needs):
    facts = {"missing_hardware": needs, "found_hardware": "none"}
    return repro(number, "not-run", f"needs {needs}; found none", **facts)


def lines(tests, **options):
    return [line for line, _ in closing_lines(tests, **options)]


def test_the_table():
    assert lines(
        {
            "t.py::test_a": repro(100, "fixed", "passes"),
            "t.py::test_b": repro(99, "fixed", "passes"),
            "t.py::test_c": repro(200, "reproduced", "rank 0: crash in t.py:3"),
            "t.py::test_d": lacking(200, "2 GPUs"),
            "t.py::test_e": lacking(30, "1 GPU"),
            "t.py::test_f": lacking(4, "1 GPU"),
        }
    ) == [
        "bug           verdict     reason",
        "b#200 test_c  reproduced  rank 0: crash in t.py:3",
        "b#99 test_b   fixed       passes",
        "b#100 test_a  fixed       passes",
        "3 of 6 repros did not run. Hardware found: none",
        "    2 not-run, needs 1 GPU: b#4, b#30",
        "    1 not-run, needs 2 GPUs: b#200 test_d",
        "6 regression tests: 1 reproduced, 2 fixed, 3 not-run",
        "3 tests did not run for lack of hardware.",
    ]


def test_it_fits_100_columns_and_loses_no_word():
    file, name = f"test_{'long_' * 8}.py", f"test_{'x' * 70}"
    reason = f"expected hang; got rank 1: crash in {file}:12; {'and so on ' * 20}end"
    shown = lines(
        {f"repros/{file}::{name}": repro(1, "different-failure", reason)}
        | {f"t.py::test_{n}": lacking(n, "1 GPU") for n in range(2, 60)},
        in_full=True,
    )
    words = " ".join(" ".join(shown).split())
    assert max(map(len, shown)) <= 100
    assert f"b#1 {name} different-failure {reason.replace(f'in {file}:', 'at line ')}" in words
    assert "b#58, b#59" in words


def test_a_long_list_of_what_did_not_run_is_cut_to_a_few_lines():
    packages = [("a",), ("a", "b"), ("c<2",), ("c<2",), ("C==3",)]
    tests = [
        *(lacking(n, needs) for n, needs in enumerate(["2 GPUs", "1 GPU", "1 GPU"])),
        *(repro(9, "not-run", f"needs {each}", to_install=each) for each in packages),
        repro(8, "not-run", "needs --repro-hazards"),
    ]
    by_id = {f"t.py::test_{n}": facts for n, facts in enumerate(tests)}
    assert lines(by_id)[:4] == [
        "9 of 9 repros did not run; -rs lists them. Hardware found: none",
        "    3 for lack of hardware, most often of 1 GPU",
        "    4 would run after: pip install a b 'c<2'",
        "    2 for other reasons",
    ]
    assert sum("not-run, needs" in line for line in lines(by_id, in_full=True)) == 7


def test_so_is_a_long_list_of_the_needs_of_other_tests():
    tests = {f"t.py::test_{n}": ReportFacts(missing_hardware=f"{n} GPUs") for n in range(2, 9)}
    assert lines(tests)[3:] == ["    1 needs 4 GPUs", "    4 have other needs, which -rs lists"]
    assert len(lines(tests, in_full=True)) == 8


def test_facts_survive_the_way_between_workers():
    facts = repro(1, "fixed", "", rank=0, control=True, notices=("a",), to_install=("b",))
    assert ReportFacts.from_dict(facts.to_dict()) == facts and ReportFacts().to_dict() == {}
