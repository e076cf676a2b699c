"""Run records, and the files in tests/stored, which release 0.1.0 wrote and nobody has edited."""

import json

import pytest
from harness import ROOT

from pytest_cudarepro._catalogue import records
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.json_files import NewerFormat

STORED = ROOT / "tests/stored/run-record.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_field_of_a_stored_record_is_read(tmp_path, encoding):
    (tmp_path / "saved.json").write_text(STORED.read_text(), encoding, newline="\r\n")
    records.write(records.read(tmp_path / "saved.json"), tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == STORED.read_text()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"partial": "no"}, BadInput, r"Expected `bool`, got `str` - at `\$.partial`"),
        ({"tests": [{"id": "a"}]}, BadInput, r"field `outcome` - at `\$.tests\[0\]`"),
        (
            {"tests": [{"id": "a", "outcome": "passed", "verdict": "mended"}]},
            BadInput,
            r"Unknown verdict 'mended' - at `\$.tests\[0\]`",
        ),
        ({"format": 0}, BadInput, r"Expected `int` >= 1 - at `\$.format`"),
        ({"format": 2, "tests": {}}, NewerFormat, "has format 2.* upgrade pytest-cudarepro"),
    ],
)
def test_an_error_names_the_file_the_place_and_the_cause(tmp_path, change, error, message):
    (tmp_path / "run.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(BadInput, match=f"^the run record run.json .*{message}") as raised:
        records.read(tmp_path / "run.json")
    assert raised.type is error
