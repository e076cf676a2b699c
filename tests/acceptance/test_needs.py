"""Which GPUs a run sees, and which tests they are enough for."""

import pytest
from harness import thorough
from machines import EIGHT_H100, MIXED, ONE_4090, gpu, simulate, uuid

pytestmark = pytest.mark.slow

ONLY_PYTEST = "import os, pytest\n"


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


@pytest.mark.parametrize("fast_path", [True, thorough(False)])
def test_nothing_leaves_the_inherited_list(project, fast_path):
    source = """
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"

        @pytest.mark.gpu(2)
        def test_it():
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "5,2"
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


def test_a_wrong_gpus_option_is_a_usage_error(project):
    run = project.run("--gpus=8", "-n2", env=simulate(project, MIXED))
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert "found 4 visible GPUs" in run.output and "Traceback" not in run.output


def test_a_whole_gpu_beside_a_sliced_one_is_reached_by_its_uuid(project):
    part = gpu(1, gib=10) | {"uuid": "MIG-1"}
    project.write("""
        @pytest.mark.gpu(memory=os.environ["MEMORY"])
        def test_it(pytestconfig, record_property):
            record_property("sees", os.environ.get("CUDA_VISIBLE_DEVICES"))
            record_property("is_a_child", pytestconfig.pluginmanager.has_plugin("cudarepro-rank"))
    """)
    mixed = simulate(project, [gpu(0), gpu(1, mig_slices=[part])], MEMORY="40GiB")
    assert project.run(env=mixed)["test_it"].properties == {"sees": uuid(0), "is_a_child": True}
    one_slice = mixed | {"CUDA_VISIBLE_DEVICES": "MIG-1", "MEMORY": "1GiB"}
    assert not project.run(env=one_slice)["test_it"].properties["is_a_child"]
