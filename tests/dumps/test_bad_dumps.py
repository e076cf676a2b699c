"""A dump is a stranger's file."""

import gzip
import os
import random
import resource
import subprocess
import sys

import pytest
from dumps import as_json, pickled, records, write

WAITS = "all_reduce barrier?"
GOOD = records(WAITS, 3, 4)
START = b"\x80\x02X\x09\x00\x00\x00pg_config0"
"""The start of a pickle that looks like a dump, and has nothing on its stack yet."""


class Touches:
    def __reduce__(self):
        return os.mkdir, ("touched",)


def nested(levels):
    return {**GOOD, "more": eval("[" * levels + "]" * levels)}


BAD = {
    "code": (pickled({**GOOD, "more": Touches()}), "names posix.mkdir, which was not loaded"),
    "an import": (START + b"cwitness\nname\n.", "names witness.name"),
    "cut short": (pickled(GOOD)[:-40], "is damaged"),
    "cut before its first key": (pickled(GOOD)[:6], "is damaged"),
    "empty": (b"", "is empty"),
    "JSON cut short": (as_json(GOOD)[:-9], "is damaged"),
    "a wrong type": (pickled({**GOOD, "entries": [{"record_id": "x"}]}), "Expected `int`"),
    "deep": (pickled(nested(20)), "more than 16 levels deep"),
    "deep JSON": (as_json(GOOD)[:-1] + b', "more": ' + b"[" * 10**6, "more than 16 levels deep"),
    "a key that overflows the stack": (START + b"})" + b"\x85" * 10**6 + b"Ns.", "time or stack"),
    "a key that takes for ever": (START + b"})" + b"2\x86" * 99 + b"Ns.", "time or stack"),
    "a huge memo": (START + b"Nr\xff\xff\xff\x7f.", "is damaged"),
    "many sets": (START + b"\x8f" * 10**6, "more memory"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_dump_is_left_out_and_the_others_are_read(project, case):
    content, message = BAD[case]
    write(project.folder / "dumps", [WAITS, "all_reduce", WAITS], size=4)
    (project.folder / "dumps/trace_3").write_bytes(content)
    project.write("open('touched', 'w')", "witness.py", "")
    result = project.cli_in_a_process("triage", "dumps")
    assert result.stdout.startswith("rank 1: hang") and "no dump of rank 3" in result.stdout
    [warning] = result.stderr.splitlines()
    assert "left out: dumps/trace_3" in warning and message in warning
    assert not (project.folder / "touched").exists()


@pytest.mark.parametrize("is_gzipped", [False, True])
def test_a_dump_past_the_size_is_refused(project, is_gzipped):
    path = project.folder / "trace_0"
    if is_gzipped:
        path.write_bytes(gzip.compress(pickled(GOOD)) + gzip.compress(bytes(1 << 20)) * 257)
    else:
        path.write_bytes(pickled(GOOD))
        os.truncate(path, 1 << 40)
    result = project.cli("triage", "trace_0")
    assert result.returncode == 2 and "more than 256 MiB" in result.stderr


def test_a_dump_needs_a_rank_in_its_name(project):
    (project.folder / "trace.pkl").write_bytes(pickled(GOOD))
    for result in project.cli("triage", "trace.pkl"), project.cli("triage", stdin=pickled(GOOD)):
        assert result.returncode == 2 and "its rank" in result.stderr


def test_changed_bytes_never_end_in_a_traceback(project):
    rng = random.Random(0)
    for rank in range(150):
        content = bytearray(pickled(records("all_reduce send>1 barrier@a=0,1?", 0, 2)))
        content[rng.randrange(len(content))] = rng.randrange(256)
        (project.folder / f"trace_{rank}").write_bytes(content)
    result = project.cli("triage", ".", "--html=page.html")
    assert result.returncode == 0 and "left out" in result.stderr


def test_running_out_of_memory_is_not_the_status_of_no_cause(project):
    (project.folder / "trace_0").write_bytes(pickled(GOOD))
    os.truncate(project.folder / "trace_0", 250 << 20)
    result = subprocess.run(
        [sys.executable, "-m", "pytest_cudarepro", "triage", project.folder / "trace_0"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (200 << 20, 200 << 20)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "memory" in result.stderr and "Traceback" not in result.stderr


def test_torch_is_not_imported(project):
    write(project.folder / "dumps", [WAITS, "all_reduce"])
    result = project.cli_in_a_process("triage", "dumps", env={"PYTHONPROFILEIMPORTTIME": 1})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pytest_cudarepro._dumps.loading" in imported and "torch" not in imported
