import getpass
import json
import os
import signal
import socket

import pytest
from harness import ROOT, thorough, wait_until
from machines import ONE_4090, simulate

from pytest_cudarepro._catalogue import records

SOURCE = """
import getpass, socket
from hypothesis import given, strategies as st

@pytest.mark.repro("https://github.com/a/b/issues/1", expect="wrong-result")
@pytest.mark.cuda_isolated
@given(n=st.integers(0, 9), path=st.just(os.getcwd()))
def test_bug(n, path):
    assert n < 3

@pytest.mark.control
@pytest.mark.parametrize("private", [os.getcwd(), f"{getpass.getuser()}@{socket.gethostname()}"])
def test_control(private):
    pass

@pytest.mark.repro("https://github.com/a/b/issues/2", expect="hang")
@pytest.mark.gpu(64)
def test_not_run():
    pass
"""
PLAIN = "import os, time, pytest\n"


@pytest.mark.parametrize("options", [[], thorough(["-n2"])], ids=["alone", "xdist"])
def test_a_record(project, options):
    assert project.write(SOURCE).run("--repro-record=run.json", *options).status == 0
    text = (project.folder / "run.json").read_text()
    record = json.loads(text)
    assert (record["format"], record["partial"], record["inventory"]["format"]) == (1, False, 1)
    assert record["versions"]["torch"].startswith("2.") and len(record["date"]) == 10
    assert record["tests"][0] == {
        "id": "test_it.py::test_bug",
        "outcome": "xfailed",
        "url": "https://github.com/a/b/issues/1",
        "control": False,
        "verdict": "reproduced",
        "kind": "wrong-result",
        "rank": 0,
        "boundary": "fails at n=3, passes at n=2 (with path='<path>')",
        "rate": None,
    }
    assert [test["verdict"] for test in record["tests"]] == ["reproduced", None, None, "not-run"]
    for private in (str(project.folder), f"{getpass.getuser()}@", f"@{socket.gethostname()}"):
        assert private not in text
    assert len(records.read(project.folder / "run.json").tests) == 4
    assert not list(project.folder.glob(".cudarepro-*"))


def test_an_interrupted_run_is_partial_and_a_killed_one_changes_nothing(project):
    project.write(
        "def test_a(): pass\ndef test_b(): open('busy', 'w'); time.sleep(600)", prelude=PLAIN
    )
    for number in (signal.SIGINT, signal.SIGKILL):
        process = project.start("--repro-record=run.json")
        wait_until((project.folder / "busy").exists)
        os.remove(project.folder / "busy")
        process.send_signal(number)
        project.finish(process)
        record = records.read(project.folder / "run.json")
        assert record.partial and [test.id for test in record.tests] == ["test_it.py::test_a"]


def test_a_run_that_stops_at_a_failure_is_partial(project):
    project.write("def test_a(): assert False\ndef test_b(): pass", prelude="").run(
        "-x", "--repro-record=run.json"
    )
    assert records.read(project.folder / "run.json").partial


def test_no_record_of_a_simulated_machine(project):
    run = project.write("def test_a(): pass", prelude="").run(
        "--repro-record=run.json", env=simulate(project, ONE_4090)
    )
    assert "no run record is written" in run.output and not (project.folder / "run.json").exists()


@pytest.mark.parametrize("path", ["missing/run.json", ".", "pytest.ini/run.json"])
def test_a_path_that_cannot_be_written_is_refused_at_once(project, path):
    run = project.write("def test_a(): pass", prelude="").run(f"--repro-record={path}")
    assert (run.status, run.tests) == (pytest.ExitCode.USAGE_ERROR, {})


@pytest.mark.parametrize("word", ["test_it.py", "test_it.py::test_a", "pytest.ini"])
def test_a_forgotten_file_name_loses_no_file_and_no_test(project, word):
    project.write("def test_a(): pass", prelude="").write("def test_b(): pass", "test_b.py", "")
    file = project.folder / word.partition("::")[0]
    before = file.read_bytes()
    run = project.run("--repro-record", word, "test_b.py")
    assert (run.status, run.tests) == (pytest.ExitCode.USAGE_ERROR, {})
    assert word in run.output and "is not a run record" in run.output
    assert file.read_bytes() == before


def test_a_file_that_appears_during_the_run_is_kept(project):
    project.write("def test_a(): Path('run.json').write_text('mine')")
    run = project.run("--repro-record=run.json")
    assert run.status != 0 and "could not write the run record" in run.output
    assert project.lines("run.json") == ["mine"]


def test_only_a_record_may_be_replaced(tmp_path):
    stored = (ROOT / "repros/records/cpu-torch-2.13.json").read_bytes()
    contents = {
        stored: True,
        b"\xef\xbb\xbf" + stored.replace(b"\n", b"\r\n"): True,
        stored.replace(b'"format": 1', b'"format": 2', 1): False,
        json.dumps(json.loads(stored)["inventory"]).encode(): False,
        b'{"format": 1, "tests": []}': False,
    }
    for content, is_a_record in contents.items():
        (tmp_path / "run.json").write_bytes(content)
        assert records.FILE.recognises(tmp_path / "run.json") == is_a_record
