"""Captures that version 0.1.0 wrote, each beside what its `triage --json` said of it."""

import json
import tarfile

import pytest
from captures import triage
from harness import ROOT

from pytest_cudarepro._capture import folder

OF_THE_FAILURE = ("kind", "rank", "signal", "where", "call", "text", "file", "line", "echoes")
OF_THE_JOB = ("versions", "variables", "next")
OF_THE_CAPTURE = ("state", "world_size", "op", "odd_values", "missing_ranks", "problems")


@pytest.fixture
def stored(project):
    with tarfile.open(ROOT / "tests/stored/captures.tar.gz") as archive:
        for member in archive.getmembers():
            if member.isfile():
                path = project.folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
    return project


@pytest.mark.parametrize(("name", "kind"), [("hang", "hang"), ("index", "exception")])
def test_the_answer_is_the_same(stored, name, kind):
    then, now = json.loads((stored.folder / f"{name}.json").read_text()), triage(stored, name)
    assert now["kind"] == kind and now.keys() >= then.keys()
    assert now["capture"].keys() >= then["capture"].keys()
    for field in OF_THE_FAILURE + OF_THE_JOB:
        assert now[field] == then[field], field
    for field in OF_THE_CAPTURE:
        assert now["capture"][field] == then["capture"][field], field
    assert now["capture"]["stack"][:1] == then["capture"]["stack"][:1]
    assert stored.cli("triage", name, "--html", "page.html").returncode == 0


def test_every_record_is_read(stored):
    capture = folder.read([stored.folder / "index"])
    ranks = [recording for recording in capture.recordings if recording.process.backend]
    assert len(ranks) == 3
    for recording in ranks:
        assert recording.flaw is None and not recording.lacks_ops
        assert recording.calls[0].name == "all_reduce"
        assert "aten.ones" in [op.name for _, op in recording.ops]
