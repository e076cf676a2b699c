import pytest
from logs import ILLEGAL, PEER, TIMEOUT, answer, read, summary, timeouts

GRID = "".join(f"(Worker_PP{pp}_TP{tp} pid=1) up\n" for pp in range(2) for tp in range(4))


@pytest.mark.parametrize(
    ("before", "rank"),
    [
        ("(Worker_TP3_EP3 pid=9) ", 3),
        ("(Worker_DP1_TP1_EP5 pid=9) ", 5),
        ("(Worker_PP0_TP2 pid=9) ", 2),
        ("(Worker_PP1_TP0 pid=9) ", None),
        ("tensor_parallel_size=2\n(Worker_PP1_TP0 pid=9) ", 2),
        (f"{GRID}(Worker_PP1_TP1 pid=1) ", 5),
        ("(EngineCore_DP3 pid=9) ", 3),
        ("(Worker_TP1 pid=8) up\n(EngineCore_DP0 pid=9) ", None),
        ("(EngineCore_DP0 pid=9) (Worker_TP1 pid=8) ", 1),
        ("(VllmWorker rank=4 pid=9) ", 4),
        ("[2026-01-05 10:00:00 TP5 EP5] ", 5),
        ("[2026-01-05 10:00:00 DP1 TP6 EP2] ", 6),
        ("[1,3]<stderr>:", 3),
        ("[prterun-n1-55@1,12]<stdout>: ", 12),
        ("[TRT-LLM] [RANK 2] [E] ", 2),
        ("Failed to start the worker on rank 7: ", 7),
        (" 0: up\n 3: ", 3),
        ("0: up\n1: [rank9]: ", 9),
        ("0: torchrun --nproc_per_node=8 a.py\n1: ", None),
        ("steps:\nfirst\nthen\nand\n3: ", None),
        ("[default2]:", 2),
        ("world_size=16\n[default2]:", None),
        ("[LoRA rank 16] ", None),
        ("torchrun --node_rank=1\n[default2]:", None),
        ("[1 DP0 TP0] up\n[1 DP0 TP1] up\n[1 DP1 TP0] up\n[1 DP1 TP1] ", 3),
        ("torchrun --nnodes=2\n[default2]:", None),
        ("[default2]:[rank10]: up\n[default2]:", 10),
        ("[local rank 1] ", None),
    ],
)
def test_prefixes(before, rank):
    assert answer(before + ILLEGAL)[1] == rank


@pytest.mark.parametrize(
    ("log", "rank"),
    [
        ("world_size=4\n" + timeouts(0, 1, 2), 3),
        ("world_size=8\n" + timeouts(0, 1, 3), None),
        ("comm 0x1 rank 0 nranks 3 cudaDev 0\n" + timeouts(0, 1), 2),
        ("torchrun --nnodes 2 \\\n  --nproc_per_node 2 a.py\n" + timeouts(0, 1, 2), 3),
        ("torchrun --nnodes $N --nproc_per_node 2 a.py\n" + timeouts(0), None),
        (timeouts(0, 1, 2), None),
        (timeouts(0, 2), None),
        ("[rank1]: step 4\n" + timeouts(0, 2, 3), None),
        ("mpirun -n 8 a\n" + timeouts(0, 1, 3), None),
        ("SLURM_NTASKS=8\n" + timeouts(0, 1, 3), None),
        ("--nnodes 29500 --nproc_per_node 8000\n" + timeouts(0, 2), None),
        ("This is rank 0 of 8\n" + timeouts(0, 1, 3), None),
        (timeouts(8, 9, 11), None),
        ("step 1\n" * 200_000 + "[rank5]: step 2\n" + timeouts(0, 1, 3), None),
        (timeouts(0, 2).replace("\n", " [repeated 2x across cluster]\n"), None),
    ],
    ids=range(15),
)
def test_a_silent_rank_is_named_only_if_it_alone_is_missing(log, rank):
    assert answer(log)[:2] == ("collective-timeout", rank)


def test_a_local_rank_is_no_rank_on_a_later_node():
    log = f"[rank8]: {PEER}\nfailed (exitcode: -11) local_rank: 2 (pid: 4)\n"
    assert (answer(log)[1], answer(log + summary((10, 2, -11)))[1]) == (None, 10)


def test_thousands_of_ranks():
    lines = [TIMEOUT, PEER, "what():  gone", "Fatal Python error: Aborted"]
    log = [f"[rank{rank}]: {line}\n" for rank in range(6000) if rank != 5990 for line in lines]
    assert answer("world_size=6000\n" + "".join(log))[:2] == ("collective-timeout", 5990)
    scattered = read(timeouts(*(n for n in range(3000) if n % 7)))
    assert scattered.rank is None and len(scattered.rank_note) < 250
