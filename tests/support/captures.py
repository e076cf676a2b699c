"""Running `cudarepro capture`, and writing captures of made-up jobs with the recorder's own ring."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import msgspec

from pytest_cudarepro._facts.calls import Call
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.ring import Ring


def start(project, *args, env=None, **options):
    options = {
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        **options,
    }
    return subprocess.Popen(
        [sys.executable, "-m", "pytest_cudarepro", "capture", *map(str, args)],
        cwd=project.folder,
        env=project.environ(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1, **(env or {})),
        text=True,
        start_new_session=True,
        **options,
    )


def finish(project, process, given=None):
    try:
        stdout, stderr = process.communicate(given, timeout=300)
    except BaseException:
        project.end_processes()
        raise
    project.assert_no_process_left()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def capture(project, *args, **options):
    return finish(project, start(project, *args, **options))


def triage(project, *folders):
    """Without look-alikes, as reading the catalogue takes longer than all the rest."""
    (project.folder / "no-repros").mkdir(exist_ok=True)
    result = project.cli("triage", "--json", "--catalogue=no-repros", *folders)
    assert result.stdout, result
    return json.loads(result.stdout)


def answer(report):
    return report["kind"], report["rank"], report["call"], report["where"]


def call_records(text, size):
    """`all_reduce:4 send>1 barrier@tp=0,1`: each call with its elements, its peer and its group.

    `all_reduce:4xint32/MAX` also has a dtype and a reduction.
    """
    counts = Counter()
    for index, word in enumerate(text.split()):
        word, _, group = word.partition("@")
        word, _, reduction = word.partition("/")
        word, _, elements = word.partition(":")
        elements, _, dtype = elements.partition("x")
        name, _, peer = word.partition(">")
        label, _, members = (group or "default").partition("=")
        listed = [int(each) for each in members.split(",")] if members else list(range(size))
        channel = group, name in ("send", "recv") and word
        counts[channel] += 1
        side = "output" if name in ("recv", "all_gather") else "input"
        layout = {"is": "tensor", "dtype": dtype or "float32", "shape": [int(elements or 1)]}
        yield {
            "index": index,
            "at": index,
            "name": name,
            "group": {"id": group or "0", "name": label, "listed": listed},
            "number": counts[channel],
            "where": f"train.py:{index + 1}",
            "reduction": reduction or None,
            "peer": int(peer) if peer else None,
            f"{side}s": [[layout, 1]],
            f"{side}_bytes": 4 * int(elements or 1),
        }


def calls(text, size):
    return [msgspec.convert(each, Call) for each in call_records(text, size)]


def raised(message, where="train.py:50", at=50):
    kind, _, message = message.partition(": ")
    error = {"type": kind, "message": message, "where": where}
    return {"is": "ending", "at": at, "is_sure": True, "code": 1, "errors": [error]}


FINISHED = {"is": "ending", "at": 40, "is_sure": True}
STALLED = {"at": 100, "status": -15, "cut": {"at": 100, "quiet": 9, "output": 1}}


def made_up(folder, ranks, *, size=None, notes=None, state=STALLED, output="", host=0, began=0):
    """`ranks` has the calls of each, as for `call_records`. Rank 1's files begin with `1-0-made`."""
    ranks = ranks if isinstance(ranks, dict) else dict(enumerate(ranks))
    size, folder = size or len(ranks), folder / f"host-{host}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / names.MAY_WARN).touch()
    (folder / names.JOB).write_text(
        json.dumps({"format": 1, "command": ["train.py"], "watcher": "w"})
    )
    (folder / names.STATE).write_text(json.dumps(state))
    (folder / names.OUTPUT.format(0)).write_text(output)
    for rank, text in ranks.items():
        process = {"is": "process", "began": began, "rank": rank, "size": size, "backend": "gloo"}
        own = {
            names.NOTES: [process, *filter(None, [(notes or {}).get(rank)])],
            names.CALLS: call_records(text, size),
        }
        for ending, records in own.items():
            ring = Ring(folder / f"{rank}-{began}-made{ending}", names.RING_BYTES[ending], tuple)
            for record in records:
                ring.write(record)
            ring.close()
    return folder


def blamed_by_capture_and_dumps(project, program, size, backend, env=None):
    """The kind and the rank by a capture of a program of `dumping.py`, and by each form of dump."""
    job = [sys.executable, Path(__file__).with_name("dumping.py"), program, size, backend]
    env = {"TORCH_FR_BUFFER_SIZE": 100, **(env or {})}
    assert capture(project, "-o", "run", "--stall=5", "--", *job, env=env).returncode == 124
    return [answer(triage(project, folder))[:2] for folder in ("run", "pickles", "json")]
