import json

import pytest
from harness import ROOT
from machines import ONE_4090


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("{", "not valid JSON"),
        ("[]", "Expected `object`, got `array`"),
        ('{"gpus": [{"index": "0", "uuid": "GPU-0"}]}', "got `str` - at `$.gpus[0].index`"),
        ('{"gpus": [{"index": 0}]}', "missing required field `uuid` - at `$.gpus[0]`"),
        ('{"driver": "550"}', "missing required field `gpus`"),
        (
            '{"gpus": [{"index": 0, "uuid": "GPU-0", "mig_slices": [{"index": 0, "uuid": "1"}]}]}',
            "uuid='1' at `$.gpus[0].mig_slices[0]`; expected a value such as",
        ),
        (json.dumps({"gpus": ONE_4090 * 2}), "two GPUs the same index"),
        ('{"format": 2, "gpus": []}', "newer than this release"),
        (" " * 2**21, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_inventory_file(project, content, message):
    if content:
        (project.folder / "machine.json").write_text(content)
    doctor = project.cli("doctor", env={"CUDAREPRO_INVENTORY": "machine.json"})
    assert doctor.returncode == 2 and message in doctor.stderr
    assert "the inventory file machine.json " in doctor.stderr


def test_pytest_refuses_a_wrong_inventory_file(project):
    run = project.write("{", "machine.json").run(env={"CUDAREPRO_INVENTORY": "machine.json"})
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "not valid JSON" in run.output and "Traceback" not in run.output


def test_every_field_of_a_stored_inventory_is_read(project):
    """Release 0.1.0 wrote the file, with `doctor --json` over the stand-in for NVML."""
    path = ROOT / "tests/stored/inventory.json"
    stored = json.loads(path.read_text())
    again = json.loads(project.cli("doctor", "--json", env={"CUDAREPRO_INVENTORY": path}).stdout)
    # These two describe the machine that runs doctor, and are no part of the inventory.
    for key in ("versions", "warnings"):
        del stored[key], again[key]
    assert again == stored


def test_an_inventory_with_a_bom_and_crlf(project):
    text = json.dumps({"gpus": ONE_4090}, indent=1).replace("\n", "\r\n")
    (project.folder / "machine.json").write_bytes(text.encode("utf-8-sig"))
    assert "RTX 4090" in project.cli("doctor", env={"CUDAREPRO_INVENTORY": "machine.json"}).stdout
