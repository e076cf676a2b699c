"""The start of a new repro, filled in from a log. Text from outside only ever becomes literals."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from pytest_cudarepro._catalogue.verdicts import UNFINISHED
from pytest_cudarepro._diagnosis.log_errors import Errors
from pytest_cudarepro._diagnosis.triage import Triage
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._kinds import Kind
from pytest_cudarepro._privacy import is_shareable

_URL = re.compile(
    r"https?://(?:www\.)?github\.com/(\w[\w-]*)/([\w.-]*[^\W_][\w.-]*)/(issues|pull)/([1-9]\d{0,9})"
    r"(?:/(?:files|commits))?/?(?:[?#][\w=&%#.-]*)?",
    re.ASCII,
)
# These choose devices or only add output.
_IRRELEVANT = re.compile(r"DEBUG|_LOG|VISIBLE_DEVICES|SOCKET_IFNAME|LAUNCH_BLOCKING|_HOME|_VERSION")
_ON_GPU = (Kind.CUBLAS_ERROR, Kind.CUDNN_ERROR, Kind.SANITIZER_FINDING)
_TEMPLATE = '''\
"""TODO: the symptom, in one sentence.

Cause (a hypothesis): TODO.
"""

import pytest

pytestmark = {marks}


@pytest.mark.repro(
{arguments})
def test_trigger({fixture}):
    # Make the calls that fail, and assert what should happen instead.
    raise NotImplementedError("{unfinished}: write the trigger")


@pytest.mark.control
def test_workaround({fixture}):
    # The nearest calls that work, with the same assertion.
    raise NotImplementedError("{unfinished}: write the control")
'''


@dataclass(frozen=True)
class Address:
    url: str
    project: str
    number: int


def parse_url(url: str) -> Address:
    parts = _URL.fullmatch(url.strip())
    if parts is None:
        raise BadInput(
            f"{url!r:.200} is not an issue or pull request; expected"
            " https://github.com/OWNER/PROJECT/issues/NUMBER, or .../pull/NUMBER"
        )
    owner, project, section, number = parts.groups()
    url = f"https://github.com/{owner}/{project}/{section}/{number}"
    return Address(url, _slug(project), int(number))


def write(
    folder: Path, address: Address, name: str | None, found: Triage | None, errors: Errors
) -> Path:
    what = _slug(name or "") or (_slug(found.kind.value) if found else "bug")
    path = folder / address.project / f"test_{address.number}_{what}.py"
    for existing in path.parent.glob(f"test_{address.number}_*.py"):
        raise BadInput(f"{existing} already exists; add the test there")
    text = _render(address, found, errors)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    return path


def _render(address: Address, found: Triage | None, errors: Errors) -> str:
    # Under the plugin a test's own timeout comes before the library's.
    kind = Kind.WRONG_RESULT if found is None else found.kind
    kind = Kind.HANG if kind is Kind.COLLECTIVE_TIMEOUT else kind
    arguments = [_literal(address.url), f"expect={_literal(kind.value)}"]
    if match := found and _match(found):
        arguments.append(f"match={_literal(match)}")
    arguments.append('cause="hypothesis"')
    marks, fixture = _marks(kind, found, errors)
    return _TEMPLATE.format(
        marks=marks[0] if len(marks) == 1 else f"[{', '.join(marks)}]",
        arguments="".join(f"    {argument},\n" for argument in arguments),
        fixture=fixture,
        unfinished=UNFINISHED,
    )


def _marks(kind: Kind, found: Triage | None, errors: Errors) -> tuple[list[str], str]:
    texts = " ".join(event.text for event in errors.events.values()).lower()
    on_gpu = kind.is_cuda or kind in _ON_GPU
    # A CUDA error in one rank of a job needs no job to reproduce, unless NCCL met it.
    in_nccl = found is not None and bool(re.search("(?i)nccl|cuda failure", found.cause.text))
    in_job = errors.ranks_seen or errors.facts.world_size or kind in (Kind.HANG, Kind.PEER_LOST)
    variables = {
        name: value
        for name, value in errors.facts.variables.items()
        if is_shareable(name, value) and not _IRRELEVANT.search(name)
    }
    options = [f"env={json.dumps(variables)}"] if variables else []
    options += ["timeout=20"] if kind is Kind.HANG else []
    if in_nccl or (not on_gpu and in_job) or found is None:
        backend = "nccl" if in_nccl or "nccl" in texts else "gloo"
        options = ["2", f'backend="{backend}"', *options]
        return [f"pytest.mark.ranks({', '.join(options)})"], "process_group"
    marks = [f"pytest.mark.cuda_isolated({', '.join(options)})"]
    marks += ["pytest.mark.sanitize()"] if kind is Kind.SANITIZER_FINDING else []
    return marks, "cuda_device" if on_gpu else ""


def _match(found: Triage) -> str | None:
    """The words of the error that should recur: no place, and no particular numbers."""
    if found.kind is Kind.CRASH:
        return found.cause.signal
    if found.kind.is_collateral:
        return None
    text = found.cause.text
    if nccl := re.search(r"Cuda failure (?:\d+ )?('[\w ]+')", text):
        return rf"Cuda failure (\d+ )?{nccl[1]}"
    message = re.split(r"\w(?:Error|Exception): |NCCL WARN |={9} ", text)[-1]
    # Up to the first path, address or quoted text, which may be private and will not recur.
    words = re.match(r"(?:[A-Za-z_()-]+[,:]? |\d+ )*[A-Za-z_()-]*(?![\w/.@]*[/@\d])", message[:70])
    literal = re.escape(words[0].strip(" ,:") if words else "").replace("\\ ", " ")
    return re.sub(r"\d+", r"\\d+", literal.replace("\\-", "-")) or None


def _literal(text: str) -> str:
    return (
        f'r"{text}"' if "\\" in text and '"' not in text and text[-1] != "\\" else json.dumps(text)
    )


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:60]
