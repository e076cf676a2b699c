"""Run a command with the CUDA build of torch on pretend GPUs: python run.py pytest tests/cuda

All of torch is real. The CUDA runtime, the driver, NVML and NCCL beneath it are the stand-ins in
this folder, so a run shows control flow, and is never evidence about a GPU or a bug.
PRETEND_GPUS sets the number of GPUs, which is 2 by default.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# The name makes its code a library's, so that no failure is placed in a pretend kernel.
SITE = HERE / "dist-packages"
"""Its entry points make torch and pytest load the stand-in's Python."""
NVIDIA = Path(sysconfig.get_path("purelib"), "nvidia")
HEADERS = ("cuda_runtime_api.h", "crt/host_config.h", "nv/target", "nvml.h", "nccl.h")


def build():
    """The folder of the library, which is kept in the environment until a source changes."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    folder = Path(sys.prefix, "pretend-cuda", digest)
    if folder.exists():
        return folder
    if missing := [name for name in HEADERS if not any(NVIDIA.glob(f"*/include/{name}"))]:
        sys.exit(f"the stand-in lacks {', '.join(missing)}; tox.ini names NVIDIA's packages")
    compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-fPIC", "-pthread"]
    includes = [f"-I{each}" for each in NVIDIA.glob("*/include")]
    folder.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))

    def compile_one(source):
        output = draft / f"{source.stem}.o"
        subprocess.run([*compiler, *includes, "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, HERE.glob("*.cpp")))
    subprocess.run([*compiler, "-shared", *objects, "-o", draft / "libpretend.so"], check=True)
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (draft / name).symlink_to("libpretend.so")
    return draft.rename(folder)


def run(command):
    folder = build()
    with tempfile.TemporaryDirectory(prefix="pretend-cuda-") as scratch:
        variables = {
            "CUDAREPRO_LOCK_DIR": f"{scratch}/locks",
            "CUDAREPRO_STAND_IN": "1",
            "LD_LIBRARY_PATH": str(folder),
            "LD_PRELOAD": str(folder / "libpretend.so"),
            "PRETEND_DIR": scratch,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.getenv("PYTHONPATH")])),
            "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch would give some ops to Triton
        }
        return subprocess.run(command, env=os.environ | variables).returncode


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]) if sys.argv[1:] else __doc__)
