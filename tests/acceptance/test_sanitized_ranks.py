import os
from pathlib import Path

import pytest
from harness import thorough
from sanitizer_logs import install, overrun

from pytest_cudarepro._hardware.machine import Machine

pytestmark = pytest.mark.slow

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
    process_group.group.barrier().wait()
    if process_group.rank == 1:
        report(OVERRUN)

@pytest.mark.sanitize
def test_finding_without_lineinfo():
    frames = ["launch() [0xadb6] in ext.so"] * 50 + ["pool in functional.py:835", "f in test_it.py:7"]
    stack = "".join(f"=========         Host Frame: {{each}}\\n" for each in frames)
    report(OVERRUN.replace(" in fill.cu:12", "").partition("=========         Host")[0] + stack)

@pytest.mark.sanitize
def test_finding_and_lost_context():
    report(OVERRUN)
    raise RuntimeError("CUDA error: unspecified launch failure")

@pytest.mark.sanitize("racecheck")
@pytest.mark.parametrize("trouble", ["never attached", "no summary", "no log"])
def test_unchecked(trouble):
    assert "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
    report(trouble)

@pytest.mark.repro("url", expect=("sanitizer-finding", "cuda-error"))
@pytest.mark.sanitize
@pytest.mark.parametrize("cuda_fails", [False, True])
def test_refused(cuda_fails):
    report("========= Error: Device not supported. Please refer to the manual\\n")
    if cuda_fails:
        raise RuntimeError("CUDA error: unknown error")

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


EXPECTED = {
    "test_clean": ("passed", ""),
    "test_finding": ("failed", "rank 1: sanitizer-finding (invalid-access) in fill.cu:12"),
    "test_unchecked[no summary]": ("failed", "did not check rank 0: its log has no summary line"),
    "test_missing_suppressions": ("error", "there is no such file"),
}
RARER = {
    "test_finding_without_lineinfo": ("failed", "(invalid-access) in test_it.py:7"),
    "test_finding_and_lost_context": ("failed", "then rank 0: launch-failure"),
    "test_unchecked[never attached]": ("failed", "before first instrumented API call"),
    "test_unchecked[no log]": ("failed", "its log cannot be read"),
    "test_refused[False]": ("failed", "did not check rank 0: it says: Error: Device not"),
    "test_refused[True]": ("failed", "did not check rank 0: it says: Error: Device not"),
    "test_crash": ("failed", "crash (SIGSEGV)"),
    "test_fixture": ("passed", ""),
}


@pytest.mark.parametrize("expected", [EXPECTED, thorough(RARER)])
def test_under_a_stand_in(project, expected):
    run = (
        project.write(SOURCE)
        .write("<x/>", "known.xml")
        .run(
            *(f"test_it.py::{name}" for name in expected),
            env={"CUDAREPRO_SANITIZER": install(project.folder / "bin")},
        )
    )
    for name, (outcome, text) in expected.items():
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
    run = project.run(env={"CUDAREPRO_SANITIZER": "absent"})
    assert run.outcomes == {"test_a": "skipped", "test_b": "skipped"}, run.output
    for test in run.tests.values():
        assert "needs compute-sanitizer" in test.text
        assert "pip install" in test.text


@pytest.mark.skipif(
    not Machine(os.environ).find_sanitizer(), reason="needs the real compute-sanitizer"
)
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


def test_a_leak_check_that_can_see_nothing_says_so(project):
    project.write("def test_it(): pass", prelude="")
    env = {"CUDAREPRO_SANITIZER": install(project.folder / "bin")}
    assert (
        "--cuda-leaks checked nothing"
        in project.run("--sanitize=memcheck", "--cuda-leaks", env=env).output
    )
