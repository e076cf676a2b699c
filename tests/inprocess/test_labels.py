import pytest

from pytest_cudarepro._inprocess.captured import labels


@pytest.mark.parametrize(
    ("command", "label"),
    [
        ("/venv/bin/python3.11 -u -X dev app/serve.py --port 80", "serve.py"),
        ("python -m vllm.entrypoints.api_server", "vllm.entrypoints.api_server"),
        ("python -uc login('hunter2')", "python -c"),
        ("bash -e launch.sh", "launch.sh"),
        ("sh -c TOKEN=hunter2", "sh -c"),
        ("nginx -g hunter2", "nginx"),
        ("python ray/_private/workers/default_worker.py", "Ray worker"),
    ],
)
def test_a_label_has_no_other_word_of_the_command(command, label):
    assert labels.of_command(command.split()) == label


def test_a_class_is_known_by_its_last_name():
    assert labels.of_target("make.<locals>.WorkerDict") == "WorkerDict"
