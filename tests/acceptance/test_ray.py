"""Real Ray, in a network namespace with only loopback: under `ray.init`, and on a running cluster."""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import only_loopback
import pytest
from captures import triage
from harness import ROOT, Run, beside, marked_line

pytestmark = [pytest.mark.slow, beside("ray")]
SUPPORT = ROOT / "tests/support"
JOB, SERVER = SUPPORT / "ray_job.py", SUPPORT / "faulty_server.py"

TESTS = """
    import ray
    import ray_job

    def test_raises():
        ray.init(address="local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20,
                 _node_ip_address="127.0.0.1")
        ray_job.main("raises")
"""
SCRIPT = f"""
    python -m pytest -p outcomes_plugin -pno:randomly --cuda-isolate test_it.py > pytest.log
    ps -e -o args= > after_the_test.txt

    cudarepro capture -o start -- ray start --head --node-ip-address 127.0.0.1 --num-cpus 1 \\
        --dashboard-host 127.0.0.1 --object-store-memory 83886080 --disable-usage-stats
    ls start/* > start.before

    cudarepro capture -o submitted --stall 6 -- ray job submit --address http://127.0.0.1:8265 \\
        --runtime-env-json '{{"env_vars": {{"PYTHONPATH": "/nowhere"}}}}' \\
        -- python {JOB} skips 2> submitted.log
    ps -e -o args= > after_the_stall.txt

    export RAY_ADDRESS=auto
    cudarepro capture -o segfaults -- python {JOB} segfaults
    cudarepro capture -o server -- python {JOB} server_segfaults
    python {JOB} none && touch uncaptured.passed
    ls start/* > start.after
"""


@pytest.fixture(scope="module")
def project(new_project):
    if not only_loopback.is_possible():
        pytest.skip("needs the right to make namespaces")
    project = new_project().write(TESTS, prelude="").write(SCRIPT, "run.sh")
    # The paths of Ray's sockets must be short, and it keeps a token in the home folder.
    home = tempfile.mkdtemp()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environ = project.environ(
        PATH=path, HOME=home, RAY_TMPDIR=home, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1
    )
    try:
        with (project.folder / "run.log").open("w") as log:
            command = only_loopback.around(["sh", "run.sh"])
            subprocess.run(
                command, cwd=project.folder, env=environ, stdout=log, stderr=log, timeout=1200
            )
    finally:
        shutil.rmtree(home)
    return project


def answer(project, folder):
    report = triage(project, folder)
    return report["kind"], report["rank"], report["process"], report["where"]


def test_an_actors_error_is_the_tests_and_no_process_of_ray_is_left(project):
    reports = list(map(json.loads, project.lines("outcomes.jsonl")))
    test = Run(1, "", reports, project.folder)["test_raises"]
    assert (test.kind, test.rank) == ("exception", 1), test.text
    assert f"Trainer rank 1: exception in {marked_line('raises', JOB)}" in test.text
    assert not [
        line for line in project.lines("after_the_test.txt") if "ray::" in line or "raylet" in line
    ]


def test_a_submitted_job_with_its_own_path_is_recorded_and_stopped_after_a_stall(project):
    printed = (project.folder / "submitted.log").read_text()
    assert answer(project, "submitted") == ("hang", 1, "Trainer rank 1", None), printed
    assert "Trainer rank 1: waiting for the next task" in printed
    assert "ray.util.client.server" not in printed
    assert f"Trainer rank 0: called barrier at {marked_line('skips', JOB)}" in printed
    assert " was stopped" in printed and "still running:" not in printed
    trainers = [line for line in project.lines("after_the_stall.txt") if "ray::Trainer" in line]
    assert all("<defunct>" in line for line in trainers)


def test_a_driver_on_a_running_cluster(project):
    assert answer(project, "segfaults") == (
        "crash",
        1,
        "Trainer rank 1",
        marked_line("segfaults", JOB),
    )


def test_the_subprocess_of_an_actor(project):
    kind, rank, process, where = answer(project, "server")
    assert (kind, rank, where) == ("crash", None, marked_line("server_segfaults", SERVER))
    assert process.startswith("faulty_server.py (pid ")


def test_no_later_job_writes_into_the_capture_under_which_the_cluster_began(project):
    assert (project.folder / "uncaptured.passed").exists()
    assert set(project.lines("start.after")) <= set(project.lines("start.before"))
