"""Every repro keeps to the conventions, and the catalogue gives its verdicts."""

import ast
import re

import pytest
from harness import ROOT, torch_is

from pytest_cudarepro._catalogue import loading, records, source
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._writing import addresses

FILES, UNREADABLE = source.read_folder(ROOT / "repros")
NO_REPORT = re.compile(
    r"No report was found in \S+'s issues and pull requests \([A-Z][a-z]+ \d{4}\),"
    r' searching for "[^"]+"(, "[^"]+")+ and "[^"]+"\.'
)


def test_every_file_and_record_can_be_read():
    assert loading.load(ROOT / "repros")[1] == UNREADABLE == []


def check_name_of_reported_bug(file, url):
    address = addresses.parse_url(url)
    assert address.url == url, "the address has a tail"
    assert re.fullmatch(
        rf"{address.project}/test_{address.number}_\w+\.py",
        str(file.path.relative_to(ROOT / "repros")),
    )
    assert not NO_REPORT.search(" ".join(file.docstring.split())), "the bug has a report"


def check_name_of_unreported_bug(file, name):
    assert re.fullmatch(r"\w+/[a-z0-9]+(-[a-z0-9]+)*", name), "expected PROJECT/words-with-dashes"
    project, words = name.replace("-", "_").split("/")
    assert file.path == ROOT / "repros" / project / f"test_unreported_{words}.py"

    last_paragraph = " ".join(file.docstring.split("\n\n")[-1].split())
    assert NO_REPORT.fullmatch(last_paragraph), (
        "the docstring does not end with where, when and for what a report was searched"
    )


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.path.stem)
def test_conventions(file):
    plans = list(file.tests.values())
    bugs = [plan.bug for plan in plans if plan.bug]
    [url] = {bug.url for bug in bugs}
    if "://" in url:
        check_name_of_reported_bug(file, url)
    else:
        check_name_of_unreported_bug(file, url)

    assert any(plan.control for plan in plans), "there is no control"
    assert all(plan.control or plan.bug for plan in plans), "a test is neither repro nor control"

    symptom, _, cause = file.docstring.partition("\n\n")
    assert symptom and cause.startswith("Cause") and "TODO" not in file.docstring
    is_guess = any(bug.cause == "hypothesis" for bug in bugs)
    assert cause.startswith("Cause (a hypothesis") == is_guess

    assert all(bug.match for bug in bugs if bug.rebuilt and Kind.HANG in bug.expect), (
        "any slow start would count as the bug"
    )
    assert all(bug.rebuilt for bug in bugs if bug.cause == "induced")
    assert all(bug.rebuilt for bug in bugs) or not re.search(r"\brebuilds?\b", cause)

    text = file.path.read_text()
    assert all(plan.rank_spec for plan in plans), "a test is not isolated"
    assert all(plan.gpu for plan in plans) or not re.search(r"torch\.cuda|\"cuda", text), (
        "a GPU need is missing"
    )
    for node in ast.walk(ast.parse(text)):
        assert not (isinstance(node, ast.Raise) and node.exc), "a repro raises nothing of its own"
        if (
            isinstance(node, ast.FunctionDef)
            and node.name in file.tests
            and file.tests[node.name].bug
        ):
            decorators = {ast.unparse(each).partition("(")[0] for each in node.decorator_list}
            assert "given" not in decorators or "example" in decorators, (
                "the reported size is not pinned"
            )


@pytest.mark.parametrize(
    ("test", "call"),
    [
        ("test_error_moves_to_attention", "= attention("),
        ("test_graph_outlives_the_group", "dist.destroy_process_group("),
    ],
)
def test_the_line_that_a_repro_names_is_the_call_that_it_means(test, call):
    [file] = [each for each in FILES if test in each.tests]
    lines = enumerate(file.path.read_text().splitlines(), 1)
    match = file.tests[test].bug.match
    [line] = [line for number, line in lines if re.search(match, f"{file.path.name}:{number}")]
    assert call in line


def test_the_cpu_records_are_whole_runs_of_committed_code():
    on_record = records.read_all(ROOT.glob("repros/records/cpu-*.json"))[0]
    assert on_record and not any(record.partial or record.modified for record in on_record)


@pytest.mark.skipif(not torch_is("==2.13.*"), reason="compares with the record of torch 2.13")
@pytest.mark.slow
def test_the_catalogue_gives_the_verdicts_on_record(project):
    unshrunk = "-ocudarepro_shrink_timeout=0.01"  # a verdict does not depend on it
    run = project.run(ROOT / "repros", "--gpus=none", "--repro-record=run.json", unshrunk, "-rs")
    assert run.status == 0, run
    now, then = map(
        records.read, [project.folder / "run.json", ROOT / "repros/records/cpu-torch-2.13.json"]
    )
    on_record = {test.id: (test.outcome, test.verdict) for test in then.tests}
    assert (
        on_record.items() <= {test.id: (test.outcome, test.verdict) for test in now.tests}.items()
    )
    assert re.search(r"not-run, needs 2 GPUs with peer access[^#]*sglang#6246", run.output)
