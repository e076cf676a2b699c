"""What a log reveals about the machine and the job."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_cudarepro._explain.advice import proposed_in
from pytest_cudarepro._explain.steps import Clue
from pytest_cudarepro._facts.settings import PREFIXES
from pytest_cudarepro._util.text import without_colour

_PREFIXES = (*PREFIXES, "AMD_SERIALIZE_", "HIP_LAUNCH_")
_OF_VARIABLES = [prefix.lower() for prefix in _PREFIXES]
KEYWORDS = (*_OF_VARIABLES, "cuda", "nccl", "torch", "driver", "nvidia", "tesla", "linux")
_NUMBER = r"(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?"
_VERSION_PATTERNS = {
    "torch": r"(?<![\w/-])(?:py)?torch(?: version)?(?: ?[:=]=? ?| {1,40})"
    rf"{_NUMBER}[\w.+]{{0,40}})",
    "cuda": rf"(?:CUDA used to build PyTorch|CUDA(?: runtime)? version):? {_NUMBER})",
    "nccl": rf"(?:NCCL version:? |nvidia-nccl-cu\d\d==){_NUMBER})",
    "driver": r"driver version:? {1,9}(\d{3}\.\d{1,3}(?:\.\d{1,3})?)",
    "linux": r"\bLinux(?:-| \S{1,80} )(\d\.\d{1,2}\.\d{1,3})",
}
_VERSIONS = {name: re.compile(text, re.IGNORECASE) for name, text in _VERSION_PATTERNS.items()}
_GPU = re.compile(
    r"\b(?:NVIDIA|Tesla) (?:GeForce )?(?:[RG]TX (?:PRO )?A?\d{3,4}(?: Ti)?"
    r"|(?:G[BH]|[ABHLPTV])\d{1,3}[A-Z]?(?:-[\w-]{1,20}| \d\dGB \w{3,6}| NVL| PCIe)?)\b"
)
_VARIABLE = re.compile(
    rf"\b((?:{'|'.join(_PREFIXES)})[A-Z0-9_]{{1,60}})"
    r"(?:=[\"']?|\\?\": ?\\?\"| set by environment to )"
    r"([\w:,^+=-][\w.:,^+=-]{0,200})(?=[\s\"'\\]|$)"
)
_PROPOSING = r"consider passing|run with|[Tt]ry (?:setting|again with)|message with"
_ADVICE = re.compile(rf"{_PROPOSING}|\b[Ss]et [A-Z_]+=")
"""A variable in such a line is only proposed, and not set."""
_PROPOSAL = re.compile(rf"(?:{_PROPOSING}|\bSet|, set) [A-Z0-9_]{{1,80}}=")
_LONGEST_PROPOSAL = 100
_HINT = re.compile(r"HINT: |^Disable \w+ \(")
_MOST_VARIABLES = 100


@dataclass(kw_only=True)
class SeenSetup:
    """The software, the GPU and the variables that a log mentions.

    Of each version and of the GPU, the first mention counts. Of a variable, the last does.
    """

    versions: dict[str, str] = field(default_factory=dict)
    gpu: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    clues: set[Clue] = field(default_factory=set)
    proposed: str | None = None
    """The setting that NCCL names in a hint under an error."""

    def learn(self, line: str, line_before: str) -> bool:
        """Return whether the line has a variable that a later one of its shape may set anew."""
        for name, pattern in _VERSIONS.items():
            if name in self.versions:
                continue
            version = pattern.search(line)
            if version:
                self.versions[name] = version[1].rstrip(".")
        if self.gpu is None:
            gpu = _GPU.search(line)
            if gpu:
                self.gpu = gpu[0]
        if _HINT.search(line):
            self.proposed = self.proposed or proposed_in(line)
        if len(self.variables) >= _MOST_VARIABLES or _ADVICE.search(line):
            return False
        settings = {name: value.rstrip(".,") for name, value in _VARIABLE.findall(line)}
        if settings and not _ends_a_wrapped_proposal(line, line_before):
            self.variables |= settings
        return bool(settings)

    def merge(self, later: SeenSetup) -> None:
        for name, version in later.versions.items():
            self.versions.setdefault(name, version)
        self.clues |= later.clues
        self.proposed = self.proposed or later.proposed
        if self.gpu is None:
            self.gpu = later.gpu
        if len(self.variables) < _MOST_VARIABLES:
            self.variables |= later.variables


def _ends_a_wrapped_proposal(line: str, line_before: str) -> bool:
    """Terminals wrap a long hint between two words, or in the middle of one."""
    before = without_colour(line_before).rstrip()[-_LONGEST_PROPOSAL:]
    after = line.lstrip()[:_LONGEST_PROPOSAL]
    return any(
        proposal.start() < len(before) < proposal.end()
        for whole in (f"{before} {after}", before + after)
        for proposal in _PROPOSAL.finditer(whole)
    )
