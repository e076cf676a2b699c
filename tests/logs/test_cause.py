import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from logs import ENCODINGS, HEALTHY, ILLEGAL, NOTICES, PEER, TIMEOUT, answer, read
from messages import BEYOND_THE_EXAMPLES, EXAMPLES, HINTS

PREFIXES = [
    "> ",
    "    ",
    "(Actor pid=123) ",
    "\x1b[36m(WorkerDict pid=9, ip=192.0.2.1)\x1b[0m ",
    "[36m(Actor pid=123)[0m ",
    "ERROR 04-15 00:31:11 [core.py:632] ",
    "F0112 14:31:24.5 4809 file.cu:88] ",
    "[E321 02:07:08.4 ProcessGroupNCCL.cpp:607] ",
    "2026-01-06T05:23:46.120Z ",
    " 45%|####5     | 9/20 [00:09<00:11,  1.0it/s]",
    "step 9 of 20, é\r",
    "loss 0.25 " * 1000,
]
WRAPPERS = [
    "",
    "RuntimeError: ",
    "  what():  [PG 0] Process group watchdog thread terminated with exception: ",
]
WEAK = ("peer-lost", "stopped", "rendezvous-error")
ECHOES = [
    *NOTICES,
    f"[rank5]: {PEER}",
    f"[rank6]:[E321 x.cpp:607] [Rank 6] {TIMEOUT}",
    *HEALTHY.splitlines()[:9],
]


@settings(derandomize=True, deadline=None, max_examples=600)
@given(
    known=st.sampled_from([*EXAMPLES, *BEYOND_THE_EXAMPLES]),
    prefixes=st.lists(st.sampled_from(PREFIXES), max_size=3),
    wrapper=st.sampled_from(WRAPPERS),
    colour=st.sampled_from(["{}", "\x1b[1;31m{}\x1b[0m", "{} [repeated 7x across cluster]"]),
    around=st.tuples(*[st.lists(st.sampled_from(ECHOES), max_size=4)] * 2),
    encoding=st.sampled_from(list(ENCODINGS)),
)
def test_the_kind_survives_any_wrapping(known, prefixes, wrapper, colour, around, encoding):
    kind, message = known
    # Among echoes, a timeout outranks a lost peer, a stop and a wait for the store.
    before, after = (
        [line for line in lines if kind not in WEAK or TIMEOUT not in line] for lines in around
    )
    # After a stop or a launcher's last words, NCCL's banner would begin the next run.
    after = [line for line in after if not line.startswith("NCCL version")]
    lines = [*before, "".join(prefixes) + colour.format(wrapper + message), HINTS, *after]
    assert read(ENCODINGS[encoding]("\n".join(lines) + "\n")).kind.value == kind


CASES = {
    "echo printed first": (f"[rank0]: {PEER}\n[rank3]: {ILLEGAL}\n{NOTICES[0]}", "illegal-memory-access", 3, 2),
    "cuBLAS is the messenger": (
        f"RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED\n...\n{ILLEGAL}",
        "illegal-memory-access", None, 3,
    ),
    "the first of unrelated errors": (
        "CUDA out of memory. Tried to allocate 2 GiB\nCUDA error: invalid argument", "out-of-memory", None, 1,
    ),
    "under NCCL's wrapper, whose brackets hold a device": (
        "n:1:2 [5] p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'\n"
        "[rank1]: DistBackendError: NCCL error in: x.hpp:268, unhandled cuda error, NCCL version 2.21.5\n"
        "[rank1]: Last error:\n[rank1]: Cuda failure 'invalid argument'",
        "invalid-argument", 1, 1,
    ),
    "a device index is no rank": ("n:1:2 [5] NCCL WARN Cuda failure 'out of memory'", "out-of-memory", None, 1),
    "the rank that did not time out": (
        "\n".join(f"[rank{rank}]:[E1 x.cpp:6] [Rank {rank}] {TIMEOUT}" for rank in (0, 1, 3)) + "\nnranks 4",
        "collective-timeout", 2, 1,
    ),
    "all ranks time out": (f"[Rank 0] {TIMEOUT}\n[Rank 1] {TIMEOUT}", "collective-timeout", None, 1),
    "one timeout in a world of unknown size": (f"[Rank 1] {TIMEOUT}", "collective-timeout", None, 1),
    "one timeout in a world of two": (f"torchrun --nproc_per_node=2\n[Rank 0] {TIMEOUT}", "collective-timeout", 1, 2),
    "the abort after a timeout": (
        f"[rank0]: {TIMEOUT}\nfailed (exitcode: -6) local_rank: 0 (pid: 4)", "collective-timeout", None, 1,
    ),
    "a segfault": (f"[rank0]: {PEER}\nfailed (exitcode: -11) local_rank: 1 (pid: 4)", "crash", 1, 2),
    "an exception with echoes": (f"[rank0]: {PEER}\n[rank1]: KeyError: 'lr'\n{NOTICES[1]}", "exception", 1, 2),
    "ranks cut into each other": (f"[rank0]: Traceback (most rec[rank2]: {ILLEGAL}", "illegal-memory-access", 2, 1),
    "a message cut in two": (
        "[rank2]: RuntimeError: CUDA error: an illegal mem[rank0]: step 4\nory access was encountered",
        "illegal-memory-access", 2, 1,
    ),
    "cut off at the end": ("RuntimeError: CUDA error: device-side ass", "device-side-assert", None, 1),
    "eaten by Markdown": ("========= Invalid global write of size 4 bytes", "sanitizer-finding", None, 1),
    "SGLang prefixes the first line only": (
        "[2025-04-12 21:11:01 TP3] Scheduler hit an exception: Traceback (most recent call last):\n"
        f'  File "a.py", line 1, in f\n    run()\n{ILLEGAL}',
        "illegal-memory-access", 3, 4,
    ),
    "a frame without source": (f'  File "<stdin>", line 1, in <module>\n{ILLEGAL}', "illegal-memory-access", None, 2),
    "the title quotes the last error": (
        "[Bug] CUDA error: invalid argument #12\n\nCUDA out of memory.\nCUDA error: invalid argument",
        "out-of-memory", None, 3,
    ),
    "only the title has the error": ("CUDA driver error: invalid argument #1081\nlog:", "invalid-argument", None, 1),
    "a warning": ("UserWarning: CUDA initialization: Error 804: forward compatibility was attempted", "driver-mismatch", None, 1),
    "prose before the log": (f"It fails with CUDA error: see below\n{ILLEGAL}", "illegal-memory-access", None, 2),
    "an unnamed kind can still be first": ("CUDA error: invalid resource handle\nCUDA out of memory.", "cuda-error", None, 1),
    "a harmless warning": (
        "UserWarning: Plan failed with a cudnnException: CUDNN_STATUS_NOT_SUPPORTED\nCUDA out of memory.",
        "out-of-memory", None, 2,
    ),
    "quoted code": (f'with raises(match="CUDA out of memory"):\n{ILLEGAL}', "illegal-memory-access", None, 2),
    "a log in JSON": (f'{{"level": "error", "message": "{ILLEGAL}"}}', "illegal-memory-access", None, 1),
    "cut into NCCL's chatter": (f"n:1:2 [0] NCCL INFO Channel 0 via P2P{ILLEGAL}", "illegal-memory-access", None, 1),
    "a rank within a subgroup": (
        f"[rank2]:[E1 x.cpp:6] [Rank 0] {TIMEOUT}\n  what():  [PG ID 2 PG GUID 3 Rank 0] terminated: [Rank 0] {TIMEOUT}",
        "collective-timeout", None, 1,
    ),
    "a crash on the second node": (
        "failed (exitcode: -11) local_rank: 1 (pid: 4)\n  rank      : 9 (local_rank: 1)\n  exitcode  : -11 (pid: 4)",
        "crash", 9, 1,
    ),
    "carriage returns alone": (f"step 1\rstep 2\r{ILLEGAL}", "illegal-memory-access", None, 1),
    "no-break spaces": (f"[21:11:01 TP2] {ILLEGAL}".replace(" ", "\xa0"), "illegal-memory-access", 2, 1),
    "after NCCL's chatter": ("NCCL INFO step 2 CUDA error: misaligned address", "misaligned-address", None, 1),
    "spaces eaten": (ILLEGAL.replace(" ", ""), "illegal-memory-access", None, 1),
    "far down": ("step 1 loss 2\n" * 100_000 + ILLEGAL, "illegal-memory-access", None, 100_001),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_cause_rank_and_line(case):
    log, *expected = CASES[case]
    assert answer(log) == tuple(expected)


@pytest.mark.parametrize(
    "offset", [*range(2**18 - 70, 2**18 + 1, 10), *range(3000, 3700, 35), 2**19 - 30]
)
def test_a_message_anywhere_in_a_huge_line(offset):
    assert answer("x" * offset + f" {ILLEGAL} " + "y" * 2**19) == ("illegal-memory-access", None, 1)


@pytest.mark.parametrize(
    "unit", ["(", "[", "cuda ", "[rank1]:", "gloo ", "error a.", "\x1b[1;", "cudaM fail", "a.cu "]
)
def test_repetitive_text_ends_without_an_error(unit):
    assert answer("timeout " + unit * (4000 // len(unit))) is None


def test_one_file_for_each_rank():
    waiting = {f"logs/rank{rank}.log": TIMEOUT for rank in (0, 1)}
    assert answer(**waiting, **{"logs/rank2.log": "world_size=3"}) == ("collective-timeout", 2, 1)
    assert answer(**waiting, **{"attempt_0/2/stderr.log": ILLEGAL}) == (
        "illegal-memory-access",
        2,
        1,
    )
    both = read(**{"rank0.log": ILLEGAL, "rank1.log": ILLEGAL})
    assert both.rank is None and "does not say which was first" in both.rank_note
