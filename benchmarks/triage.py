"""`cudarepro triage` against a loop that only reads the lines, and on logs and dumps of two sizes.

Usage: python benchmarks/triage.py [MIB]
"""

import os
import pickle
import random
import re
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from timing import ENVIRON, in_turn, print_machine, ratio

ERROR = "[rank3]: RuntimeError: CUDA error: an illegal memory access was encountered\n"
TIMEOUT = "[rank3]: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)\n"
CALLS_IN_A_DUMP = 2000
"""So many does torch keep by default."""
READ_LINES = "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"


def training_lines() -> Iterator[str]:
    """Mostly metrics and NCCL's chatter. One line in twenty is free text that never repeats."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]
    while True:
        rank, step = rng.randrange(8), rng.randrange(10**6)
        prefix = f"(Actor pid={9000 + rank}) [2026-01-06 05:{step % 60:02}:{step % 59:02}]"
        if step % 20 == 0:
            yield f"{prefix} sample: {' '.join(rng.choices(words, k=15))}\n"
        elif step % 20 < 4:
            yield f"node0:{step}:{step + 9} [{rank}] NCCL INFO Channel {rank}/0 via P2P/CUMEM\n"
        else:
            yield f"{prefix} [rank{rank}]: step {step} loss {rng.random():.4f} on cuda:{rank}\n"


def measure(command: list[str], peaks: list[int]) -> float:
    began = time.perf_counter()
    process = subprocess.Popen(command, env=ENVIRON, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    peaks.append(usage.ru_maxrss // 1024)
    return time.perf_counter() - began


def write_logs(folder: Path, ranks: int) -> None:
    lines = training_lines()
    text = "".join(next(lines) for _ in range(1000))
    for rank in range(ranks):
        log = folder / f"run/attempt_0/{rank}/stderr.log"
        log.parent.mkdir(parents=True)
        log.write_text(re.sub(r"\[rank\d\]", f"[rank{rank}]", text + TIMEOUT * (rank != 9)))


def write_dumps(folder: Path, ranks: int) -> None:
    """Rank 9 has not made the last call, in which the others wait."""
    frames = [{"name": "step", "filename": "/job/train.py", "line": line} for line in range(20)]
    entries = [
        {
            "frames": frames,
            "record_id": number - 1,
            "process_group": ("0", "default_pg"),
            "collective_seq_id": number,
            "p2p_seq_id": 0,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": number,
            "input_sizes": [[1024]],
            "input_dtypes": ["Float"],
            "output_sizes": [[1024]],
            "output_dtypes": ["Float"],
            "state": "completed" if number < CALLS_IN_A_DUMP else "scheduled",
            "retired": number < CALLS_IN_A_DUMP,
        }
        for number in range(1, CALLS_IN_A_DUMP + 1)
    ]
    groups = {"0": {"desc": "default_pg", "ranks": str(list(range(ranks)))}}
    folder.mkdir()
    for rank in range(ranks):
        dump = {"version": "2.10", "pg_config": groups, "entries": entries[: -(rank == 9) or None]}
        (folder / f"trace_{rank}").write_bytes(pickle.dumps(dump, protocol=2))


def compare_sizes(what: str, write: Callable[[Path, int], None]) -> None:
    measures, peaks = {}, []
    with tempfile.TemporaryDirectory() as parent:
        for ranks in (256, 1024):
            write(Path(parent, str(ranks)), ranks)
            command = [sys.executable, "-m", "pytest_cudarepro", "triage", f"{parent}/{ranks}"]
            measures[str(ranks)] = partial(measure, command, peaks)
        times = in_turn(measures, 3)
    print(f"a folder of 1,024 {what}: {median(times['1024']):.1f} s in {max(peaks)} MiB")
    print(f"1,024 {what} / 256 {what}: {ratio(times, '1024', '256')}")


if __name__ == "__main__":
    print_machine()
    size = (int(sys.argv[1]) if len(sys.argv) > 1 else 1024) * 2**20
    with tempfile.TemporaryDirectory() as folder:
        for form, ending in (("lines", "\n"), ("one line", " ")):
            log, lines, peaks = Path(folder, "train.log"), training_lines(), []
            with log.open("w") as file:
                while file.tell() < size:
                    file.write("".join(next(lines) for _ in range(10_000)).replace("\n", ending))
                file.write(ERROR)
            triage = [sys.executable, "-m", "pytest_cudarepro", "triage", str(log)]
            loop = [sys.executable, "-c", READ_LINES, str(log)]
            measures = {"triage": partial(measure, triage, peaks)}
            measures |= {"loop": partial(measure, loop, [])} if form == "lines" else {}
            times = in_turn(measures, 3)
            took = median(times["triage"])
            print(f"{size >> 20} MiB, {form}: triage {took:.1f} s in {max(peaks)} MiB")
            if "loop" in times:
                print(f"triage / loop: {ratio(times, 'triage', 'loop')}")
    compare_sizes("logs", write_logs)
    compare_sizes("dumps", write_dumps)
