"""Every file that a user names is written in one way. `list --html` stands for them all here."""

import os
import resource
import subprocess
import sys

import pytest
from captures import made_up

MINE = "<!DOCTYPE html>\n<h1>my site</h1>"


@pytest.fixture
def project(project):
    (project.folder / "repros").mkdir()
    return project


@pytest.mark.parametrize("command", [["list"], ["triage", "run"]], ids=" ".join)
@pytest.mark.parametrize(("name", "text"), [("index.htm", MINE), ("a.html", "notes"), ("b", "\n")])
def test_a_file_of_the_users_is_kept(project, command, name, text):
    made_up(project.folder / "run", ["barrier", ""])
    result = project.write(text, name).cli(*command, "--html", name)
    assert result.returncode == 2 and f"{name} exists and is not a page" in result.stderr
    assert (project.folder / name).read_text() == text


def test_our_own_page_is_replaced_however_it_was_saved(project):
    page = project.folder / "page.html"
    page.touch(0o600)
    assert project.cli("list", "--html", page).returncode == 0
    written = page.read_bytes()
    page.write_bytes(b"\xef\xbb\xbf" + written.replace(b"\n", b"\r\n"))
    assert project.cli("list", "--html", page).returncode == 0
    assert (page.read_bytes(), page.stat().st_mode & 0o777) == (written, 0o600)


def test_a_page_of_the_first_release_is_still_ours(project):
    earlier = (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        '<meta name="viewport" content="width=device-width, initial-scale=1"><title>Old</title>'
    )
    assert project.write(earlier, "page.html").cli("list", "--html", "page.html").returncode == 0
    assert "The catalogue" in (project.folder / "page.html").read_text()


def test_a_link_stays_and_what_is_behind_it_decides(project):
    link = project.folder / "link.html"
    link.symlink_to("site")
    assert project.cli("list", "--html", link).returncode == 0
    assert link.is_symlink() and "The catalogue" in (project.folder / "site").read_text()
    assert project.write(MINE, "site").cli("list", "--html", link).returncode == 2
    assert link.read_text() == MINE


def test_a_pipe_is_written_to_and_not_replaced(project):
    os.mkfifo(pipe := project.folder / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert project.cli("list", "--html", pipe).returncode == 0
        assert pipe.is_fifo() and "The catalogue" in reader.read()


@pytest.mark.parametrize(
    ("name", "message"), [("repros", "is a folder"), ("missing/a.html", "folder that exists")]
)
def test_a_path_that_cannot_be_written(project, name, message):
    result = project.cli("list", "--html", name)
    assert result.returncode == 2 and message in result.stderr


def test_a_write_that_fails_leaves_the_earlier_file(project):
    project.cli("list", "--html", "repros/page.html")
    earlier = (project.folder / "repros/page.html").read_text()
    result = subprocess.run(
        [sys.executable, "-B", "-m", "pytest_cudarepro", "list", "--html=repros/page.html"],
        cwd=project.folder,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert result.returncode == 2 and "page.html could not be written" in result.stderr
    assert [path.read_text() for path in (project.folder / "repros").iterdir()] == [earlier]
