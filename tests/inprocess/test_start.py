"""One captured job, which can import nothing but torch, and whose forks end in different ways."""

import ctypes
import json
import re
import subprocess
import sys

import pytest
from captures import capture

from pytest_cudarepro._inprocess import names, ring

JOB = """
import os, sys

OURS = {"_pytest", "hypothesis", "jinja2", "msgspec", "packaging", "pluggy", "pynvml", "pytest",
        "webencodings", "xdist"}

class Missing:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in OURS:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Missing())
import torch
import torch.distributed as dist

def fail_in_a_function():
    raise SystemExit(4)

case = None
for name in sys.argv[1:]:
    if (pid := os.fork()) == 0:
        case = name
        break
    os.waitpid(pid, 0)
    print(name, pid, flush=True)

if case:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(3))
    dist.destroy_process_group()
if case == "exit-3":
    sys.exit(3)
if case == "exit-text":
    sys.exit("text")
if case == "raise-3":
    raise SystemExit(3)  # this line
if case == "raise-0":
    raise SystemExit(0)
if case == "in-a-function":
    fail_in_a_function()
if case == "caught":
    try:
        sys.exit(3)
    except SystemExit:
        pass
if case == "raised-again":
    try:
        sys.exit(3)
    except BaseException:
        raise
if case == "at-once":
    os._exit(3)
if case == "failing-fork":
    if os.fork() == 0:
        sys.exit(9)
    os.wait()
"""
EXIT_FILES = {
    "exit-3": [3],
    "exit-text": [1],
    "raise-3": [3],
    "raise-0": [0],
    "in-a-function": [4],
    "caught": [0],
    "raised-again": [3],
    "at-once": [3],
    "failing-fork": [0],
}
needs_glibc = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "on_exit"), reason="needs glibc")


@pytest.fixture(scope="module")
def files(new_project):
    """The path of each case's notes."""
    project = new_project().write(JOB, "job.py", "")
    result = capture(project, "--ops", "-o", "run", "--", sys.executable, "job.py", *EXIT_FILES)
    assert result.returncode == 0 and "not recorded" not in result.stderr, result.stderr
    assert "cudarepro: warning" not in result.stderr
    pids = dict(line.split() for line in result.stdout.splitlines())
    return {case: next(project.folder.glob(f"run/*/{pid}-*.notes")) for case, pid in pids.items()}


def records(path, ending):
    entries, is_whole = ring.read(path.with_suffix(ending).read_bytes(), names.RING_BYTES[ending])
    assert is_whole
    return [json.loads(entry.text) for entry in entries]


def ending_of(path):
    [note] = [note for note in records(path, names.NOTES) if note["is"] == "ending"]
    return note


def test_a_job_is_recorded_without_our_other_dependencies(files):
    path = files["exit-3"]
    membership, call = records(path, names.CALLS)
    assert (membership["rank"], membership["size"], call["name"]) == (0, 1, "all_reduce")
    assert "aten.ones" in [op["name"] for op in records(path, names.OPS)]
    assert ending_of(path)["code"] == 3


@needs_glibc
def test_the_true_exit_code_is_recorded(files):
    found = {case: list(path.with_suffix(names.EXIT).read_bytes()) for case, path in files.items()}
    assert found == EXIT_FILES


def test_the_ending_has_the_line_of_a_raise_and_no_exit_that_was_caught(files):
    [line] = [number for number, text in enumerate(JOB.split("\n"), 1) if "# this line" in text]
    assert ending_of(files["raise-3"])["where"] == f"job.py:{line}"
    assert "where" not in ending_of(files["in-a-function"])
    assert "code" not in ending_of(files["caught"])
    assert ending_of(files["raised-again"])["code"] == 3


@pytest.mark.slow
@needs_glibc
def test_a_process_without_a_group_keeps_its_files_only_if_it_fails(project):
    project.write("import sys, torch\nraise SystemExit(int(sys.argv[1]))", "job.py", "")
    script = '"$0" job.py 0 & "$0" job.py 3; wait'
    assert capture(project, "-o", "run", "--", "sh", "-c", script, sys.executable).returncode == 0
    assert [path.read_bytes() for path in project.folder.glob("run/*/*.exit")] == [b"\3"]
    assert len(list(project.folder.glob("run/*/*.notes"))) == 1


def test_a_rank_without_peers_need_not_import_torch():
    code = (
        "import signal, sys; from pytest_cudarepro._inprocess import names, start;"
        " start.take_stacks_of_rank(1); signal.raise_signal(names.DUMP_SIGNAL);"
        " sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "in <module>" in result.stdout


def test_a_python_that_is_not_watched_imports_nothing_of_ours(project):
    code = "import sys; print([name for name in sys.modules if 'cudarepro' in name])"
    environ = project.environ(CUDAREPRO_CAPTURE=None)
    assert subprocess.check_output([sys.executable, "-c", code], env=environ, text=True) == "[]\n"


def test_the_variable_alone_reaches_a_python_whose_path_was_replaced(project):
    script = 'PYTHONPATH=/nowhere "$0" -c "raise KeyError(1)"; exit $?'
    printed = capture(project, "-o", "run", "--", "sh", "-c", script, sys.executable).stderr
    assert re.search(r"(?m)^python[\d.]* -c \(pid \d+\): exception\n  KeyError: 1", printed), (
        printed
    )


@pytest.mark.slow
def test_a_rank_that_cannot_see_the_folder_says_so_and_runs_on(project):
    code = (
        "import torch.distributed as dist;"
        " dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1);"
        " dist.barrier()"
    )
    command = ["env", "CUDAREPRO_CAPTURE=/only/on/the/head/node", sys.executable, "-c", code]
    result = capture(project, "-o", "run", "--", *command)
    assert result.returncode == 0
    assert (
        "rank 0 is not recorded, as its machine cannot see /only/on/the/head/node" in result.stderr
    )
    assert "note: no process was recorded" in result.stderr


PROGRAMS = {
    "a module named like Python's": "import token; print(token.VALUE)",
    "a console": (
        "import code\nclass Console(code.InteractiveConsole):\n"
        "    def write(self, text): print('own')\nConsole().runsource('1 / 0')"
    ),
    "a daemon": (
        "import os\nos.closerange(3, 1024)\nfiles = [open(f'f{n}', 'w') for n in range(6)]\n"
        "if os.fork() == 0:\n    [print('child', file=file, flush=True) for file in files]\n"
        "else:\n    os.wait(); print([open(file.name).read() for file in files])"
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_watching_changes_no_result(project, name):
    project.write(PROGRAMS[name], "app/job.py", "")
    if "token" in PROGRAMS[name]:
        project.write("VALUE = 1", "app/token.py", "")
    command = [sys.executable, "app/job.py"]
    alone = subprocess.check_output(command, cwd=project.folder, text=True)
    watched = capture(project, "-o", "run", "--", *command)
    assert (watched.returncode, watched.stdout) == (0, alone), watched.stderr


def test_the_child_of_a_script_without_torch_is_named(project):
    source = """
        import subprocess, sys
        assert len(sys.argv) == 1
        subprocess.run([sys.executable, __file__, "again"], check=True)
    """
    project.write(source, "job.py", "")
    printed = capture(project, "-o", "run", "--", sys.executable, "job.py").stderr
    assert re.search(r"(?m)^job.py \(pid \d+\): wrong-result in job.py:3", printed), printed
