import pytest
from sanitizer_logs import overrun, prefixed

from pytest_cudarepro._tools import sanitizer_log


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
    ],
)
def test_only_a_summary_proves_that_it_checked(log, checked):
    assert (parse(prefixed(log)).unchecked is None) is checked


@pytest.mark.parametrize(
    "refusals",
    [
        ["Error: Failed to initialize WDDM debugger interface.", "Error: Device not supported."],
        ["Error: Confidential compute mode detected. compute-sanitizer will be disabled."],
        ["Error: CUDA Dynamic Parallelism is not supported by the selected tool"],
        ["Error: Detected a failure to track a kernel launch. Future records might be incomplete"]
        * 3,
    ],
)
@pytest.mark.parametrize("others", [0, 1])
def test_a_refusal_is_counted_as_an_error_but_is_no_finding(refusals, others):
    log = parse(prefixed("\n".join([*refusals, f"ERROR SUMMARY: {len(refusals) + others} errors"])))
    assert len(log.findings) == others and all(each in log.unchecked for each in refusals)
