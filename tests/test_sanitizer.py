import os
import sys
from pathlib import Path

import pytest
from harness import STAND_INS

from pytest_cudarepro._diagnosis import sanitizer, sanitizer_log


def prefixed(text):
    return "".join(f"========= {line}\n" for line in text.splitlines())


def overrun(thread):
    return prefixed(f"""\
Invalid __global__ write of size 4 bytes
    at fill(float *)+0x90 in fill.cu:12
    by thread ({thread},0,0) in block (0,0,0)
    Access to 0x7f000000001{thread} is out of bounds
    Saved host backtrace up to driver entry point at kernel launch time
        Host Frame: launch() [0xadb6] in ext.so
 """)


def parse(text):
    return sanitizer_log.parse(text.splitlines())


def test_repeats_are_folded():
    [finding] = parse(overrun(4) + overrun(5) + prefixed("ERROR SUMMARY: 2 errors")).findings
    assert (finding.kind, finding.kernel, finding.source) == (
        "invalid-access",
        "fill(float *)",
        "fill.cu:12",
    )
    assert (finding.thread, finding.address) == (
        "thread (4,0,0) in block (0,0,0)",
        "0x7f0000000014",
    )
    assert finding.count == 2


@pytest.mark.parametrize(
    ("record", "kind", "kernel"),
    [
        (
            "Invalid __shared__ read of size 16 bytes\n    at k()+0x10\n    Address 0x4 is misaligned",
            "misaligned-access",
            "k()",
        ),
        (
            "Invalid __global__ read of size 4 bytes\n    at 0x70 in old.cu:3:k(int)",
            "invalid-access",
            "k(int)",
        ),
        (
            "Error: Race reported between Write access at k()+0x90 in f.cu:41\n    and Read access at k()+0x100",
            "race",
            "k()",
        ),
        (
            "Uninitialized __global__ memory read of size 4 bytes\n    at k()+0x10",
            "uninitialized-read",
            "k()",
        ),
        (
            "Barrier error detected. Divergent thread(s) in warp\n    at k()+0x10",
            "barrier-error",
            "k()",
        ),
        ("Leaked 1,024 bytes at 0x7f00", "leak", None),
        ("Some check of a later version", "other", None),
    ],
)
def test_kinds_of_finding(record, kind, kernel):
    [finding] = parse(prefixed(f"{record}\n \nERROR SUMMARY: 1 error")).findings
    assert (finding.kind, finding.kernel) == (kind, kernel)


@pytest.mark.parametrize(
    ("log", "checked"),
    [
        ("COMPUTE-SANITIZER\nERROR SUMMARY: 0 errors", True),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", True),
        ("", False),
        ("COMPUTE-SANITIZER", False),
        ("Error: Device not supported. Please refer to the manual\nERROR SUMMARY: 0 errors", False),
    ],
)
def test_only_a_summary_proves_that_it_checked(log, checked):
    assert (parse(prefixed(log)).unchecked is None) is checked


def install(folder):
    program = folder / "compute-sanitizer"
    folder.mkdir(parents=True, exist_ok=True)
    program.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{STAND_INS}/compute_sanitizer.py" "$@"\n'
    )
    program.chmod(0o755)
    return program


@pytest.mark.parametrize("variable", ["PATH", "CUDA_HOME", "CONDA_PREFIX", None])
def test_where_it_is_found(tmp_path, monkeypatch, variable):
    program = install(tmp_path / "nvidia" / "cu13" / "bin")
    if variable is None:
        monkeypatch.syspath_prepend(tmp_path)
    environ = {variable: str(program.parent if variable == "PATH" else program.parents[1])}
    assert sanitizer.find(environ) == program


SOURCE = f"""
import functools, json

def report(text):
    Path(os.environ["SANITIZER_FINDINGS"]).write_text(text)

OVERRUN = {overrun(4)!r}

@pytest.mark.sanitize(kernels="fill", exclude_kernels=["regex=nccl.*"], suppressions="known.xml")
def test_clean(tmp_path):
    options = dict(json.loads(os.environ["SANITIZER_OPTIONS"]))
    assert options["--tool"] == "memcheck" and options["--kernel-name"] == "kns=fill"
    assert options["--kernel-name-exclude"] == "regex=nccl.*" and os.path.isfile(options["--suppressions"])
    assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"

@pytest.mark.sanitize
@pytest.mark.ranks(2, backend="gloo")
def test_finding(process_group):
    dist.all_reduce(torch.ones(1))
    if process_group.rank == 1:
        report(OVERRUN)

@pytest.mark.sanitize
def test_finding_and_lost_context():
    report(OVERRUN)
    raise RuntimeError("CUDA error: unspecified launch failure")

@pytest.mark.sanitize("racecheck")
@pytest.mark.parametrize("trouble", ["never attached", "no summary", "no log"])
def test_unchecked(trouble):
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
    report(trouble)

@pytest.mark.sanitize
def test_crash():
    ctypes.string_at(0)

@pytest.mark.sanitize(suppressions="missing.xml")
def test_missing_suppressions():
    pass

def test_fixture(sanitizer):
    assert sanitizer.run(["true"], tool="initcheck").clean
    assert not sanitizer.run(["false"]).clean
    assert not sanitizer.run(["sleep", "60"], timeout=0.5).clean
    result = sanitizer.run(functools.partial(report, OVERRUN))
    assert not result.clean and [each.source for each in result.findings] == ["fill.cu:12"]
    with pytest.raises(Exception, match="use a function at the top of a module"):
        sanitizer.run(lambda: None)
"""


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project().write(SOURCE).write("<x/>", "known.xml")
    return project.run(env={"CUDAREPRO_SANITIZER": install(project.folder / "bin")})


@pytest.mark.parametrize(
    ("name", "outcome", "text"),
    [
        ("test_clean", "passed", ""),
        ("test_finding", "failed", "rank 1: sanitizer-finding (invalid-access) in fill.cu:12"),
        ("test_finding_and_lost_context", "failed", "then rank 0: launch-failure"),
        ("test_unchecked[never attached]", "failed", "before first instrumented API call"),
        ("test_unchecked[no summary]", "failed", "no summary line"),
        ("test_unchecked[no log]", "failed", "its log cannot be read"),
        ("test_crash", "failed", "crash (SIGSEGV)"),
        ("test_missing_suppressions", "error", "there is no such file"),
        ("test_fixture", "passed", ""),
    ],
)
def test_under_a_stand_in(run, name, outcome, text):
    assert run[name].outcome == outcome and text in run[name].text, run[name].text


def test_the_option_needs_no_edit_and_doctor_names_the_program(project):
    project.write(
        "def test_it(): assert 'synccheck' in os.environ['SANITIZER_OPTIONS']",
        prelude="import os\n",
    )
    env = {"CUDAREPRO_SANITIZER": install(project.folder / "bin")}
    project.run("--sanitize=synccheck", env=env).assert_all_passed()
    assert "/bin/compute-sanitizer" in project.cli("doctor", env=env).stdout


def test_without_the_program_tests_skip(project):
    project.write(
        "@pytest.mark.sanitize\ndef test_a(): pass\ndef test_b(sanitizer): pass",
        prelude="import pytest\n",
    )
    for test in project.run(env={"CUDAREPRO_SANITIZER": "absent"}).tests.values():
        assert test.outcome == "skipped" and "pip install" in test.text


@pytest.mark.skipif(not sanitizer.find(os.environ), reason="needs the real compute-sanitizer")
def test_the_real_program_is_never_clean_unless_it_attached(project):
    project.write("""
        @pytest.mark.sanitize
        def test_marker():
            Path("ran").touch()

        @pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
        def test_fixture(sanitizer, tool):
            result = sanitizer.run(["/bin/true"], tool=tool, kernels="a", exclude_kernels="b")
            assert not result.clean and "first instrumented API call" in result.unchecked
    """)
    run = project.run()
    assert run.tests.pop("test_marker").outcome in ("failed", "error")
    assert set(run.outcomes.values()) == {"passed"}, run
    assert "compute-sanitizer did not check rank 0" in run.output
    # With no driver library at all, the target dies before it runs.
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if any(Path(folder, "libcuda.so.1").exists() for folder in folders):
        assert (project.folder / "ran").exists()
