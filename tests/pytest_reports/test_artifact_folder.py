import re
import time
from pathlib import Path

import pytest

from pytest_cudarepro._pytest_reports.artifact_folder import ArtifactFolder, name_for

NODEID = "tests/test_a.py::TestB::test_c[1-x]"


def test_a_name_shows_its_id():
    assert re.fullmatch(r"tests-test_a\.py-TestB-test_c-1-x-[0-9a-f]{8}", name_for(NODEID))


def test_odd_ids_get_plain_and_distinct_names():
    long = "a" * 500
    ids = ["t[a/b]", "t[a:b]", "t[A:B]", "../../t", "..", "-rf", "试", "验", "\udcff\n\0"]
    ids += [f"{long}1{long}", f"{long}2{long}"]
    names = {name_for(nodeid).lower() for nodeid in ids}
    assert len(names) == len(ids)
    assert all(re.fullmatch(r"\w[\w.-]{7,119}", name, re.ASCII) for name in names)


@pytest.fixture
def earlier(tmp_path):
    folder = ArtifactFolder(tmp_path, NODEID, time.time())
    folder.append(Path("attempt-1/report.txt"), "old")
    return folder.path


def test_the_folder_of_an_earlier_run_is_replaced(tmp_path, earlier):
    assert ArtifactFolder(tmp_path, NODEID, time.time()).path == earlier
    assert not (earlier / "attempt-1").exists()


@pytest.mark.parametrize("why", ["a file of the user's", "no list", "a link", "a run beside ours"])
def test_any_other_folder_is_left_alone(tmp_path, earlier, why):
    began = time.time()
    if why == "a file of the user's":
        (earlier / "attempt-1/notes.txt").write_text("mine")
    elif why == "no list":
        (earlier / ".cudarepro").unlink()
    elif why == "a link":
        earlier.symlink_to(earlier.rename(tmp_path / "moved"))
    else:
        began -= 60
    assert ArtifactFolder(tmp_path, NODEID, began).path.name == f"{earlier.name}-2"
    assert (earlier / "attempt-1/report.txt").read_text() == "old"
