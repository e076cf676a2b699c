import pytest

from pytest_cudarepro._pytest_reports.location import find_file

FILES = [
    "tests/test_it.py",
    "other/test_it.py",
    "src/a/utils.py",
    "src/b/utils.py",
    "src/a/model.py",
    ".tox/model.py",
    "env/pyvenv.cfg",
    "env/site-packages/library/model.py",
]


@pytest.mark.parametrize(
    "place, frames, expected",
    [
        ("test_it.py:3", [], "tests/test_it.py"),
        ("utils.py:3", ["{}/src/a/utils.py:2", "{}/src/b/utils.py:3"], "src/b/utils.py"),
        ("utils.py:3", ["{}/src/b/utils.py:3", "../src/b/utils.py:3"], "src/b/utils.py"),
        ("utils.py:3", ["{}/src/a/utils.py:2"], "src/a/utils.py"),
        ("utils.py:3", ["{}/src/a/utils.py:3", "{}/src/b/utils.py:3"], None),
        ("utils.py:3", [], None),
        ("model.py:3", [], "src/a/model.py"),
        ("model.py:3", ["model.py:3"], "src/a/model.py"),
        ("model.py:6", [], None),
        ("model.py:0", [], None),
        ("model.py:3", ["{}/env/site-packages/library/model.py:3"], None),
        ("model.py:3", ["/on/another/host/model.py:3"], None),
        ("kernel.cu:3", [], None),
    ],
)
def test_the_file_of_a_line(tmp_path, place, frames, expected):
    for file in FILES:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("pass\n" * 5)

    def split(text):
        file, _, line = text.format(tmp_path).rpartition(":")
        return file, int(line)

    found = find_file(
        *split(place),
        frames=list(map(split, frames)),
        test_file=tmp_path / "tests/test_it.py",
        working_folder=tmp_path / "tests",
        root=tmp_path,
    )
    assert found == (expected and tmp_path / expected)
