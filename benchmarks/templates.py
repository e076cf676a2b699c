"""How many templates live at once, and in how much memory, with 50 distinct `env` settings."""

import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from timing import ENVIRON, WITH_PLUGIN, print_machine

SOURCE = """
import pytest

@pytest.mark.parametrize(
    "number",
    [pytest.param(n, marks=pytest.mark.cuda_isolated(env={"SETTING": str(n)})) for n in range(%d)],
)
def test_nothing(number):
    pass
"""


def peaks(settings: int) -> tuple[int, int]:
    templates = memory = 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_many.py").write_text(SOURCE % settings)
        parent = psutil.Popen(WITH_PLUGIN, cwd=folder, env=ENVIRON, stdout=subprocess.DEVNULL)
        while parent.poll() is None:
            with suppress(psutil.Error):
                templates = max(templates, len(parent.children()))
                tree = [parent, *parent.children(recursive=True)]
                memory = max(memory, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.2)
    if parent.returncode:
        raise SystemExit(f"pytest exited with {parent.returncode}")
    return templates, memory


if __name__ == "__main__":
    print_machine()
    for settings in (5, 50):
        templates, memory = peaks(settings)
        print(f"{settings} settings: at most {templates} templates, {memory / 2**20:.0f} MiB (PSS)")
