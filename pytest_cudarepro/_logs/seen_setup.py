"""What a report reveals about the machine and the job."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

KEYWORDS = ("cuda", "nccl", "cublas", "torch", "driver", "nvidia", "tesla", "linux")
_NUMBER = r"(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?"
_VERSIONS = {
    name: re.compile(pattern, re.IGNORECASE)
    for name, pattern in {
        "torch": r"(?<![\w/-])(?:py)?torch(?: version)?(?: ?[:=]=? ?| {1,40})"
        rf"{_NUMBER}[\w.+]{{0,40}})",
        "cuda": rf"(?:CUDA used to build PyTorch|CUDA(?: runtime)? version):? {_NUMBER})",
        "nccl": rf"(?:NCCL version:? |nvidia-nccl-cu\d\d==){_NUMBER})",
        "driver": r"driver version:? {1,9}(\d{3}\.\d{1,3}(?:\.\d{1,3})?)",
        "linux": r"\bLinux(?:-| \S{1,80} )(\d\.\d{1,2}\.\d{1,3})",
    }.items()
}
_GPU = re.compile(
    r"\b(?:NVIDIA|Tesla) (?:GeForce )?(?:[RG]TX (?:PRO )?A?\d{3,4}(?: Ti)?"
    r"|(?:G[BH]|[ABHLPTV])\d{1,3}[A-Z]?(?:-[\w-]{1,20}| \d\dGB \w{3,6}| NVL| PCIe)?)\b"
)
_VARIABLE = re.compile(
    r"\b((?:NCCL|CUDA|CUBLAS|TORCH|PYTORCH)_[A-Z0-9_]{1,60})"
    r"(?:=[\"']?|\\?\": ?\\?\"| set by environment to )"
    r"([\w:,^+=-][\w.:,^+=-]{0,200})(?=[\s\"'\\]|$)"
)
_ADVICE = re.compile(r"consider passing|run with|try setting|\b[Ss]et [A-Z_]+=")


@dataclass
class SeenSetup:
    versions: dict[str, str] = field(default_factory=dict)
    gpu: str | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def learn(self, line: str) -> None:
        for name, pattern in _VERSIONS.items():
            if name not in self.versions and (found := pattern.search(line)):
                self.versions[name] = found[1].rstrip(".")
        if self.gpu is None and (found := _GPU.search(line)):
            self.gpu = found[0]
        if not _ADVICE.search(line) and len(self.variables) < 100:
            self.variables |= {name: value.rstrip(".,") for name, value in _VARIABLE.findall(line)}

    def merge(self, later: SeenSetup) -> None:
        self.versions |= {n: each for n, each in later.versions.items() if n not in self.versions}
        self.gpu = self.gpu or later.gpu
        if len(self.variables) < 100:
            self.variables |= later.variables
