"""Which GPUs a run sees, and which tests they are enough for."""

import json

import pytest
from machines import EIGHT_H100, MIXED, ONE_4090, simulate, uuid

from pytest_cudarepro._hardware import versions, visibility
from pytest_cudarepro._hardware.inventory import Gpu

ONLY_PYTEST = "import os, pytest\n"
THREE = [Gpu(0, "GPU-aa"), Gpu(1, "GPU-ab"), Gpu(2, "GPU-c")]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("all", []),
        ("0,0", []),
        ("0,,1", [0]),
        ("1, 0", [1, 0]),
        ("1gpu2,2x", [1, 2]),
        ("GPU-c,GPU-aa", [2, 0]),
        ("GPU-c,GPU-a,GPU-ab", [2]),
        ("GPU-c, GPU-aa", [2]),
        ("gpu-c", []),
        ("0,GPU-c", [0]),
        ("GPU-c,0", [2]),
    ],
)
def test_cuda_visible_devices(setting, indices):
    assert [gpu.index for gpu in visibility.visible(THREE, setting)] == indices


@pytest.mark.parametrize(
    ("option", "indices"),
    [
        ("2", [0, 1]),
        ("all", [0, 1, 2]),
        ("none", []),
        ("2,", [2]),
        ("2,0", [2, 0]),
        ("GPU-ab", [1]),
    ],
)
def test_forms_of_the_gpus_option(option, indices):
    assert [gpu.index for gpu in visibility.select(option, THREE)] == indices


@pytest.mark.parametrize(
    ("version", "specifier", "holds"),
    [
        ("2.14.0.dev20260601+cu130", ">=2.14", True),
        ("6.11.0-19-generic", "==6.11.*", True),
        ("550.127.08", ">=550.54", True),
        ("2.9.1", ">=2.10", False),
        (None, "!=1", False),
    ],
)
def test_versions(version, specifier, holds):
    assert versions.holds(version, specifier) is holds


NEEDS = {
    "any": "gpu",
    "eight": "gpu(8)",
    "hopper": "gpu(capability='>=9.0')",
    "big": "gpu(memory='40GiB')",
    "geforce": "gpu(name='geforce.*4090')",
    "nvlink": "gpu(2, nvlink=True)",
    "p2p": "gpu(4, p2p=True)",
    "exclusive": "gpu(compute_mode='exclusive-process')",
    "alone": "gpu(alone=True)",
}
MARKED = "".join(
    f"@pytest.mark.{mark}\ndef test_{name}(gpus, record_property):"
    " record_property('got', [gpu.index for gpu in gpus])\n"
    for name, mark in NEEDS.items()
)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (
            EIGHT_H100,
            {"any": [0], "eight": [*range(8)], "hopper": [0], "big": [0], "nvlink": [0, 1]}
            | {"p2p": [0, 1, 2, 3], "alone": [0]},
        ),
        (ONE_4090, {"any": [0], "geforce": [0], "alone": [0]}),
        (MIXED, {"any": [0], "big": [1], "nvlink": [1, 3], "exclusive": [2], "alone": [0]}),
        ([], {}),
    ],
    ids=["8xH100", "1x4090", "mixed", "none"],
)
def test_the_same_tests_run_or_skip_by_machine(project, gpus, expected):
    run = project.write(MARKED, prelude=ONLY_PYTEST).run(env=simulate(project, gpus))
    ran = {
        name[5:]: test.properties["got"]
        for name, test in run.tests.items()
        if test.outcome != "skipped"
    }
    assert (run.status, ran) == (0, expected)
    assert f"{len(NEEDS) - len(ran)} tests did not run for lack of hardware" in run.output
    assert "simulated" in run.output
    if gpus is ONE_4090:
        assert (
            "needs 2 GPUs with NVLink; found 1 (NVIDIA GeForce RTX 4090)" in run["test_nvlink"].text
        )


def test_strict_hardware_fails_only_hardware_skips(project):
    source = """
        @pytest.mark.gpu(2)
        def test_hardware(): pass
        @pytest.mark.versions(torch=">=99", driver=">=500")
        def test_version(): pass
    """
    run = project.write(source, prelude=ONLY_PYTEST).run(
        "--strict-hardware", env=simulate(project, ONE_4090)
    )
    assert run.outcomes == {"test_hardware": "failed", "test_version": "skipped"}
    assert "needs torch>=99; found torch 2." in run["test_version"].text


@pytest.mark.parametrize("fast_path", [True, False])
def test_nothing_leaves_the_inherited_list(project, fast_path):
    source = f"""
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"

        @pytest.mark.gpu(2)
        def test_it():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "{uuid(5)},{uuid(2)}"
        @pytest.mark.gpu(3)
        def test_too_many(): pass
    """
    env = simulate(project, EIGHT_H100, CUDA_VISIBLE_DEVICES="2,7,5")
    run = project.write(source, prelude=ONLY_PYTEST).run(
        "--gpus=2,0", f"-ocudarepro_fast_path={fast_path}", env=env
    )
    assert run.outcomes == {"test_it": "passed", "test_too_many": "skipped"}


def test_share_gpus(project):
    source = """
        @pytest.mark.ranks(2)
        def test_shared(gpus, record_property):
            assert len(gpus) == 1 and os.environ["LOCAL_RANK"] == "0"
            record_property(os.environ["NCCL_HOSTID"], os.environ["NCCL_NET"])

        @pytest.mark.ranks(2)
        @pytest.mark.gpu(2)
        def test_real_ones(): pass
    """
    project.write(source, prelude=ONLY_PYTEST)
    run = project.run("--share-gpus", env=simulate(project, ONE_4090))
    assert run.outcomes == {"test_shared": "passed", "test_real_ones": "skipped"}
    assert list(run["test_shared"].properties.values()) == ["Socket", "Socket"]
    assert "P2P, NVLink, shared memory and NVLS were not tested" in run.output
    assert set(project.run(env=simulate(project, ONE_4090)).outcomes.values()) == {"skipped"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("8", "asks for more than there are: found 4 visible GPUs"),
        ("0", "ambiguous"),
        ("0,0", "names a GPU twice"),
        ("4,", "no GPU at position 4"),
        ("GPU-zz", "unknown UUID"),
        ("many", "expected a count"),
    ],
)
def test_a_wrong_gpus_option(project, option, message):
    run = project.run(f"--gpus={option}", "-n2", env=simulate(project, MIXED))
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert message in run.output and "Traceback" not in run.output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ('{"gpus": [{"index": "0", "uuid": "GPU-0"}]}', "index='0'"),
        ('{"gpus": [{"index": 0}]}', "lacks the field 'uuid'"),
        ('{"format": 2, "gpus": []}', "newer than this release"),
        (" " * 2**21, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_inventory_file(project, content, message):
    if content:
        (project.folder / "machine.json").write_text(content)
    env = {"CUDAREPRO_INVENTORY": "machine.json"}
    run, doctor = project.run(env=env), project.cli("doctor", env=env)
    assert (run.status, doctor.returncode) == (pytest.ExitCode.USAGE_ERROR, 2)
    assert message in run.output and message in doctor.stderr and "Traceback" not in run.output


def test_an_inventory_with_a_bom_and_crlf(project):
    text = json.dumps({"gpus": ONE_4090}, indent=1).replace("\n", "\r\n")
    (project.folder / "machine.json").write_bytes(text.encode("utf-8-sig"))
    assert "RTX 4090" in project.cli("doctor", env={"CUDAREPRO_INVENTORY": "machine.json"}).stdout
