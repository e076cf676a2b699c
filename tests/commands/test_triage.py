import gzip
import json
import subprocess
import sys

import pytest
from logs import ENCODINGS, HEALTHY, ILLEGAL, PEER, traceback


@pytest.mark.parametrize("log", [HEALTHY, traceback("OSError: no network") + "step 1 loss 2\n"])
def test_no_error(project, log):
    result = project.cli("triage", stdin=log.encode())
    assert (result.returncode, result.stdout.count("\n")) == (1, 1)
    report = json.loads(project.cli("triage", "--json", stdin=log.encode()).stdout)
    assert [report[name] for name in ("kind", "rank", "line")] == [None] * 3


REPORT = f"""\
PyTorch version: 2.6.0+cu124
GPU 0: NVIDIA H100 80GB HBM3
Nvidia driver version: 550.127.08
[rank1]: {PEER}
[rank2]: {PEER}
[rank0]: Cuda failure 'invalid argument' caf\xe9 \x07\x1b]0;title\x9b2J
"""


def test_the_report(project):
    text = project.cli("triage", stdin=REPORT.encode()).stdout
    assert text.startswith("rank 0: invalid-argument at line 6\n")
    assert "echo (line 4, ranks 1, 2, 2 times)" in text
    assert "seen: NVIDIA H100 80GB HBM3, torch 2.6.0+cu124, driver 550.127.08" in text
    assert "NCCL_CUMEM_ENABLE" in text and "\nlooks like sglang#6246" in text
    assert all(character.isprintable() for character in text.replace("\n", ""))


def test_a_projects_own_repros_do_not_hide_the_packaged_look_alikes(project):
    own = "@pytest.mark.repro('https://github.com/a/own/issues/1', expect='invalid-argument', match='Cuda failure')"
    project.write(f"{own}\ndef test_it(): pass", "repros/own/test_1_it.py")
    text = project.cli("triage", stdin=REPORT.encode()).stdout
    assert "looks like own#1" in text and "looks like sglang#6246" in text


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_report(project, encoding):
    clean, other = (
        project.cli("triage", "--json", stdin=ENCODINGS[name](REPORT))
        for name in ("utf-8", encoding)
    )
    expected, report = json.loads(clean.stdout), json.loads(other.stdout)
    if encoding in ("latin-1", "utf-16-be without a bom"):  # accents are lost, and nothing else
        assert report.pop("text").startswith(expected.pop("text").partition("é")[0])
    assert (other.returncode, report) == (0, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x7fELF" + bytes(range(256)), "is a binary file"),
        (bytes(5000), "is empty"),
        (gzip.compress(REPORT.encode())[:-20], "damaged gzip"),
        (None, "No such file"),
        ("folder", "holds no log"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(project, content, message):
    path = project.folder / "x.log"
    if content is not None:
        path.mkdir() if content == "folder" else path.write_bytes(content)
    result = project.cli("triage", "x.log")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "x.log" in result.stderr and message in result.stderr


def test_one_huge_line_takes_little_memory_and_no_torch(project):
    script = (
        "import re, sys; from pytest_cudarepro.cli import main; assert main(['triage']) == 0;"
        "assert 'torch' not in sys.modules;"
        "assert int(re.search(r'VmHWM:\\s+(\\d+)', open('/proc/self/status').read())[1]) < 100_000"
    )
    log = b"x" * 150_000_000 + ILLEGAL.encode()
    subprocess.run([sys.executable, "-c", script], input=log, env=project.environ(), check=True)


@pytest.mark.parametrize(
    ("source", "names"),
    [("y = x + 1", []), ("torch.zeros_like(p, pin_memory=True)", ["GRPO-Zero#5"])],
)
def test_a_look_alike_agrees_in_more_than_the_kind(project, source, names):
    log = traceback("RuntimeError: CUDA error: invalid argument").replace("step()", source)
    report = json.loads(project.cli("triage", "--json", stdin=log.encode()).stdout)
    assert [each["name"] for each in report["look_alikes"]] == names
