"""What starts the ranks of an exported script, as torchrun would, and waits for them.

All that follows the imports is copied into the script. So it needs only torch and the standard
library, and is kept short and free of annotations for those who read it in a bug report.
"""
# mypy: allow-untyped-defs, allow-untyped-calls, disable-error-code="union-attr"

import faulthandler
import importlib.metadata
import os
import subprocess
import sys
import time
from pathlib import Path

import torch


def print_versions(libraries):
    found = [f"Python {sys.version.split()[0]}", f"torch {torch.__version__}"]
    for name in libraries:
        for distribution in importlib.metadata.distributions(name=name):
            found.append(f"{name} {distribution.version}")
    print("running on", ", ".join(found), file=sys.stderr)


def run_rank(work, rank, folder):
    faulthandler.enable()
    try:
        work(rank, folder)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()
        Path(folder, f"passed{rank}").touch()
        sys.stdin.read()  # stay, as a peer may still be in the last collective
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # an ordinary exit can block on a lost peer


def run_all_ranks(envs, folder, seconds_to_end):
    ranks = []
    try:
        for rank, own in enumerate(envs):
            env = {name: value for name, value in (os.environ | own).items() if value is not None}
            command = [sys.executable, "-u", __file__, str(rank), folder]
            ranks.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
        while len(list(Path(folder).glob("passed*"))) < len(ranks):
            time.sleep(0.05)
            if any(process.poll() is not None for process in ranks):
                time.sleep(0.5)  # for the others to print their errors
                return f"failed; exit codes of the ranks: {[process.poll() for process in ranks]}"
        for process in ranks:
            process.stdin.close()
        codes = [process.wait(seconds_to_end) for process in ranks]
        if any(codes):
            return f"failed as the ranks ended; their exit codes: {codes}"
        print("passed")
    finally:
        for process in ranks:
            process.kill()
            process.wait()
