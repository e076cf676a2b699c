"""Kinds, hang reports and differing variables of live failures."""

import re

import pytest
from harness import source

SOURCE = """
from datetime import timedelta

pytestmark = pytest.mark.ranks(2, backend="gloo", timeout=60)
ILLEGAL = "CUDA error: an illegal memory access was encountered"

def reduce(size=1):
    dist.all_reduce(torch.ones(size))

def test_messenger():
    try:
        raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`")
    finally:
        raise RuntimeError(ILLEGAL)

def test_wrapped():
    try:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
    except RuntimeError as error:
        raise ValueError("the engine died") from error

def test_cuda_error_under_nccl():
    print("host:1:2 [0] transport/p2p.cc:275 NCCL WARN Cuda failure 'invalid argument'")
    raise RuntimeError("NCCL error in: NCCLUtils.hpp:268, unhandled cuda error")

def test_assertion_that_quotes_an_error():
    assert ILLEGAL == ""

def test_abort_with_last_words(process_group):
    if process_group.rank == 1:
        print(f"  what():  watchdog thread terminated with exception: {ILLEGAL}", file=sys.stderr)
        os.abort()
    reduce()

def test_watchdog(process_group):
    if process_group.rank == 0:
        print("[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4)")
        os.abort()
    time.sleep(60)

def test_gloo_timeout(process_group):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if process_group.rank == 1:
        time.sleep(60)
    dist.all_reduce(torch.ones(1), group=group)

@pytest.mark.parametrize("is_host", [True, False], ids=["taken", "absent"])
def test_store(is_host):
    import socket
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if os.environ["RANK"] == "1":
            dist.TCPStore(*holder.getsockname(), 1, is_host, timedelta(seconds=0.3))

@pytest.mark.ranks(4, backend="gloo", timeout=5)
def test_missing_collective(process_group):
    for _ in range(11):
        reduce()
    if process_group.rank == 1:
        time.sleep(60)
    reduce()

@pytest.mark.ranks(2, backend="gloo", timeout=2)
def test_mismatched_collectives(process_group):
    reduce() if process_group.rank == 0 else dist.broadcast(torch.ones(1), 0)

@pytest.mark.ranks(2, backend="gloo", timeout=2)
def test_finished_early(process_group):
    if process_group.rank == 0:
        reduce()

def test_variables(process_group):
    if process_group.rank == 0:
        os.environ["NCCL_CUMEM_ENABLE"] = "0"
    os.environ.update(TORCH_SAME="1", UNRELATED=str(process_group.rank))
    reduce()
    assert process_group.rank == 0
"""
pytestmark = source(SOURCE)


@pytest.mark.parametrize(
    ("name", "kind", "ranks"),
    [
        ("test_messenger", "illegal-memory-access", (0, 1)),
        ("test_wrapped", "out-of-memory", (0, 1)),
        ("test_cuda_error_under_nccl", "invalid-argument", (0, 1)),
        ("test_assertion_that_quotes_an_error", "wrong-result", (0, 1)),
        ("test_abort_with_last_words", "illegal-memory-access", (1,)),
        ("test_watchdog", "collective-timeout", (1,)),
        ("test_gloo_timeout", "collective-timeout", (1,)),
        ("test_store[taken]", "rendezvous-error", (1,)),
        ("test_store[absent]", "rendezvous-error", (0,)),
        ("test_missing_collective", "hang", (1,)),
        ("test_mismatched_collectives", "hang", (None,)),
        ("test_finished_early", "hang", (1,)),
    ],
)
def test_kind_and_rank(run, name, kind, ranks):
    assert run[name].kind == kind and run[name].rank in ranks, run[name].text


def test_a_missing_collective(run):
    text = run["test_missing_collective"].text
    assert "ranks 0, 2, 3 wait in all_reduce #12; rank 1 never called it" in text


def test_mismatched_collectives(run):
    text = run["test_mismatched_collectives"].text
    assert "rank 0 waits in all_reduce #1; rank 1 waits in broadcast #1" in text


@source("""
    @pytest.mark.ranks(4, backend="gloo", timeout=3, env={"TORCH_FR_BUFFER_SIZE": "0"})
    def test_it(shared_tmp_path):
        pair, rank = divmod(int(os.environ["RANK"]), 2)
        dist.init_process_group("gloo", f"file://{shared_tmp_path}/{pair}", rank=rank, world_size=2)
        time.sleep(60) if (pair, rank) == (1, 1) else dist.all_reduce(torch.ones(1 + pair))
""")
def test_worlds_of_the_tests_own_are_matched_apart(run):
    assert run["test_it"].rank == 3 and "first difference" not in run["test_it"].text
    assert "\nrank 2 waits in all_reduce #1; rank 3 never called it" in run["test_it"].text


def test_a_rank_that_finished_is_not_given_anothers_line(run):
    assert "rank 1: hang (timeout after 2 s) in test_it.py\n" in run["test_finished_early"].text


def test_variables_that_differ(run):
    report = run["test_variables"].text.partition("variables that differ between ranks:\n")[2]
    assert re.findall(r"(?m)^  .*", report) == [
        "  NCCL_CUMEM_ENABLE: '0' on rank 0; unset on rank 1"
    ]


# It stands for a torch whose kernel faults without a word, and takes no time to import.
LOSES_ITS_CONTEXT = """
import sys
from importlib.util import find_spec, module_from_spec
from types import ModuleType, SimpleNamespace

faults = []

def synchronize():
    if faults:
        raise RuntimeError("CUDA error: unspecified launch failure")

fake = sys.modules["torch"] = module_from_spec(find_spec("torch"))
fake.cuda = sys.modules["torch.cuda"] = SimpleNamespace(_initialized=True)
fake._C = ModuleType("torch._C")
vars(fake._C).update(
    _cuda_synchronize=synchronize,
    _cuda_isInBadFork=lambda: False,
    _cuda_getDeviceCount=lambda: 1,
    _cuda_hasPrimaryContext=lambda device: True,
    _cuda_exchangeDevice=lambda device: 0,
    _cuda_maybeExchangeDevice=lambda device: 0,
)

def test_loses_it(): faults.append("unseen")
def test_notices(): synchronize()
"""


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "::test_notices or an earlier test lost the CUDA context"),
        (["-x", "-ocudarepro_context_probe=always"], "::test_loses_it lost the CUDA context"),
    ],
)
def test_a_lost_context_is_put_on_one_test_only_where_that_was_shown(project, options, words):
    run = project.write(LOSES_ITS_CONTEXT, prelude="").run(*options)
    assert words in run.output
