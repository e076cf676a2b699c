"""torch's analyser of flight records, NCCL's RAS, compute-sanitizer and core dumps."""

import pytest
from logs import ILLEGAL, read, timeouts, traceback


def unjoined(group, missing, members="{0, 1, 2, 3}"):
    return (
        f"Not all ranks joining collective, sequence number: 5\ninternal record id: 4\n"
        f"group info: {group}\ncollective: nccl:broadcast\nmissing ranks: {missing}\n"
        f"input sizes: [[8]]\nexpected ranks: {members}\ncollective state: started\n"
        "collective stack trace: \n broadcast at /v/distributed_c10d.py:9\n<module> at /app/a.py:4\n"
    )


def differing(*ranks, error="COLLECTIVE_DTYPE_MISMATCH"):
    errors = ", ".join(f"Culprit rank {rank}; Error type: {error}" for rank in ranks)
    return (
        "Collective sequence number: 5 has errors\ngroup info: 0:default_pg\n"
        f"world size: 4\nexpected ranks: {{0, 1, 2, 3}}\nerror msg: {errors}\n"
    )


ANALYSES = {
    "one is missing": (unjoined("0:default_pg", "{3}"), 3),
    "two are": (unjoined("0:default_pg", "{1, 3}"), None),
    "one of them waits elsewhere": (unjoined("0:default_pg", "{1, 3}") + unjoined("2:tp", "{3}", "{1, 3}"), 3),
    "they wait for each other": (unjoined("1:a", "{1}", "{0, 1}") + unjoined("2:b", "{0}", "{0, 1}"), None),
    "a group's later collectives": (unjoined("0:default_pg", "{3}") + unjoined("0:default_pg", "{0, 1}"), 3),
    "an older release": (unjoined("0", "{1}", "4").replace(", sequence number: 5", " 5 at entry 4"), 1),
    "the oldest": ("Not all ranks joining collective for group 0:default_pg collective nccl:reduce  Missing ranks are {2}  [[4]] [[4]] 4 started", 2),
    "one differs": (differing(2), 2),
    "the one that the others are compared with differs": (differing(1, 2, 3), 0),
    "a pipeline": (differing(0, 1, 2).replace("world size", "collective: nccl:recv 3<-2\nworld size"), None),
    "two differ": (differing(1, 2), None),
    "only the states differ": (differing(2, error="COLLECTIVE_STATE_MISMATCH"), None),
}  # fmt: skip


@pytest.mark.parametrize("case", ANALYSES)
def test_the_analyser(case):
    log, rank = ANALYSES[case]
    assert (read(log).kind.value, read(log).rank) == ("hang", rank)
    after_a_timeout = read(timeouts(7) + log)
    assert (after_a_timeout.kind.value, after_a_timeout.rank) == ("collective-timeout", rank)


TABLE = """\
Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         2         8        16        16   RUNNING  MISMATCH
    1         2         1         8         8        16   RUNNING      OK

Errors
======

Warnings
========

"""
WHO = "GPU 5 managed by process 905 on node 192.0.2.7"
PROCESS = "process 905 on 192.0.2.7"


def counts(group, most, one):
    return (
        f"#{group}-0 (0123456789abcdef) MISMATCH\n"
        "  Communicator ranks have different AllGather operation counts\n"
        f"  7 ranks have launched up to operation {most}\n"
        f"  Rank 5 has launched up to operation {one} -- {WHO}\n\n"
    )


SILENT = "#0-0 (0123456789abcdef) INCOMPLETE\n  Missing communicator data from 1 rank\n"
DEAD = "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n  Process 905 on node 192.0.2.7 managing GPU 5\n\n"
REPORTS = {
    "one is behind": (TABLE + counts(0, 41, 40), "hang", 5, None),
    "one is ahead": (TABLE + counts(0, 40, 41), "hang", None, None),
    "a part of the world": (TABLE + counts(1, 41, 40), "hang", None, PROCESS),
    "a paste without the table": (counts(0, 41, 40), "hang", None, PROCESS),
    "one does not answer": (f"{TABLE}{SILENT}  Rank 13 -- {WHO}\n\n{counts(1, 40, 41)}", "hang", 13, None),
    "an older release": (f"{TABLE}{SILENT}  The missing rank: 13\n", "hang", 13, None),
    "one is dead": (f"{TABLE}{DEAD}{SILENT}  Rank 13 -- {WHO}\n", "peer-lost", 13, None),
    "an error": (
        f"{TABLE}#0-0 (0123456789abcdef) ERROR\n  Asynchronous error on 1 rank\n  Rank 9 reported System error -- {WHO}\n",
        "nccl-error", 9, None,
    ),
    "after a healthy one": (TABLE + TABLE + counts(0, 41, 40), "hang", 5, None),
}  # fmt: skip


@pytest.mark.parametrize("case", REPORTS)
def test_ras(case):
    log, *expected = REPORTS[case]
    found = read(log)
    assert [found.kind.value, found.rank, found.process] == expected


def test_a_report_of_ras_without_trouble_is_no_cause():
    assert read(TABLE) is None


def test_a_second_report_of_ras_shows_whether_the_job_hangs():
    behind = TABLE + counts(0, 41, 40)
    assert "second report" in read(behind).rank_note
    assert read(behind * 2).rank_note.endswith("fewer collectives than the others")
    assert read(behind + TABLE + counts(0, 901, 900)) is None
    assert read(behind + TABLE) is None


FINDING = "========= Invalid __shared__ write of size 2 bytes\n"
HOST = "=========     Saved host backtrace up to driver entry point at kernel launch time\n"
KERNELS = {
    "compute-sanitizer": (
        f"{FINDING}=========     at scan(int *)+0x90 in /src/scan.cu:31\n{HOST}", "sanitizer-finding", "scan(int *)", "scan.cu:31",
    ),
    "an older one": (f"{FINDING}=========     at 0x90 in /src/scan.cu:31:scan\n", "sanitizer-finding", "scan", "scan.cu:31"),
    "the line of another finding": (
        f"{FINDING}=========     at scan+0x90\n{HOST}=========\n{FINDING}=========     at sort+0x10 in sort.cu:7\n",
        "sanitizer-finding", "scan", None,
    ),
    "the driver writes a dump": (
        "[07:08:09.1] coredump: Detected an exception of type CUDBG_EXCEPTION_WARP_MISALIGNED_ADDRESS (6)\n"
        "[07:08:09.1] coredump:   - Device: 0\n[07:08:09.2] coredump:   #0\t0x7f10\t_Z4scanPi\nat CUDAException.cpp:43\nAborted (core dumped)",
        "misaligned-address", "_Z4scanPi", None,
    ),
    "cuda-gdb": (
        "Opening GPU coredump: core.7\nCUDA Exception: Warp Out-of-range Address\n"
        "#0  0x7f10 in scan<<<(1,1,1),(32,1,1)>>> ()\n    at /src/scan.cu:31\n#1  0x7f00 in outer () at /src/outer.cu:2\n",
        "illegal-memory-access", "scan", "scan.cu:31",
    ),
    "an assertion": (
        "Opening GPU coredump: core.7\nAssertion failed.\n#0  0x7f10 in scan<<<(1,1,1),(32,1,1)>>> () at scan.cu:31\n",
        "device-side-assert", "scan", "scan.cu:31",
    ),
    "a kernel that hangs": (
        "Opening GPU coredump: core.7\n#0  0x7f10 in spin<<<(1,1,1),(32,1,1)>>> () at spin.py:12\n", "hang", "spin", "spin.py:12",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", KERNELS)
def test_a_kernel_and_its_line(case):
    log, kind, kernel, where = KERNELS[case]
    found = read(log)
    assert (found.kind.value, found.location) == (kind, where)
    assert found.evidence == (f"in the kernel {kernel}",)


def test_a_core_dump_adds_its_kernel_to_the_jobs_own_error():
    found = read(traceback(ILLEGAL) + KERNELS["cuda-gdb"][0])
    assert (found.location, found.evidence) == (
        "train.py:7",
        ("in the kernel scan, at scan.cu:31",),
    )
