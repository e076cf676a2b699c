"""One test as a script that needs no pytest: only torch, and what the test itself imports."""

from __future__ import annotations

import ast
import json
import os
import re
import sys
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill, indent
from typing import Literal

from pytest_cudarepro._export import calling, versions
from pytest_cudarepro._export.extraction import Extract
from pytest_cudarepro._export.literals import Literals
from pytest_cudarepro._isolation.parent.environment import of_network
from pytest_cudarepro._isolation.protocol.topology import Topology
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.own_files import OwnFile, start_of
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.project_words import project_words
from pytest_cudarepro._util.secrets import Secrets

SIGNATURE = "Exported by pytest-cudarepro. It exits with 0 if the test passes, else with 1."
FIXTURES = {
    "process_group": "group",
    "cuda_device": "device",
    "launch_blocking": "None",
    "shared_tmp_path": 'Path(folder, "shared")',
    "tmp_path": "Path(tempfile.mkdtemp(dir=folder))",
}
"""The fixtures that a script can stand in for."""

_LEAST_SECONDS_TO_END = 10
_OWN_NAMES = {"ENV_OF_RANKS", "run_test", "run_rank", "run_all_ranks", "print_versions"}
_ON_DEMAND = {
    "SimpleNamespace": "from types import SimpleNamespace",
    "importlib.metadata.": "import importlib.metadata",
    "socket.create": "import socket",
    "torch.nn.attention.": "import torch.nn.attention",
    "ExitStack()": "from contextlib import ExitStack",
    "(contextmanager(": "from contextlib import contextmanager",
    "re.search(pattern, text)": "import re",
}
_IMPORTS = ["faulthandler", "os", "subprocess", "sys", "tempfile", "time", "torch"]
_RUNNER = """\
ENV_OF_RANKS = {envs}


def run_rank(rank, folder):
    faulthandler.enable()
{set_up}
{calls}
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    faulthandler.cancel_dump_traceback_later()
    Path(folder, f"passed{{rank}}").touch()
    sys.stdin.read()  # stay, as a peer may still be in the last collective


def run_all_ranks(folder):
{shared}
    ranks = []
    try:
        for rank, own in enumerate(ENV_OF_RANKS):
            env = {{**os.environ, **shared, {rank_variables}**own}}
            env = {{name: value for name, value in env.items() if value is not None}}
            command = [sys.executable, "-u", __file__, str(rank), folder]
            ranks.append(subprocess.Popen(command, env=env, stdin=subprocess.PIPE))
        while len(list(Path(folder).glob("passed*"))) < len(ranks):
            time.sleep(0.05)
            if any(process.poll() is not None for process in ranks):
                time.sleep(0.5)  # for the others to print their errors
                return f"failed; exit codes of the ranks: {{[each.poll() for each in ranks]}}"
        for process in ranks:
            process.stdin.close()
        if any(codes := [process.wait({end_seconds}) for process in ranks]):
            return f"failed as the ranks ended; their exit codes: {{codes}}"
        print("passed")
    finally:
        for process in ranks:
            process.kill()
            process.wait()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        try:
            run_rank(int(sys.argv[1]), sys.argv[2])
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)  # an ordinary exit can block on a lost peer
        sys.exit()
    print_versions()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(run_all_ranks(folder))
"""
_RANK_VARIABLES = '**dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank)), '
_AGENT_STORE = """\
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
_store = torch.distributed.TCPStore(
    host, port, is_master=True, wait_for_workers=False,
    master_listen_fd=listener.detach(), use_libuv=False,
)
shared.update(MASTER_PORT=str(port))
shared.update(TORCHELASTIC_USE_AGENT_STORE="True")"""
_GROUP = """\
torch.distributed.init_process_group(
    "{backend}", init_method=f"file://{{folder}}/store", rank=rank, world_size={ranks}{eager}
)
world = torch.distributed.group.WORLD
group = SimpleNamespace(
    rank=rank, world_size={ranks}, backend="{backend}", device={device}, group=world
)"""


@dataclass(frozen=True)
class Exportable:
    file: Path
    module: Mapping[str, object]
    function: str
    arguments: Sequence[str]
    owner: calling.Owner | None
    steps: Sequence[calling.OwnFixture | calling.Hooks]
    """What sets it up, in pytest's order."""
    plan: Plan
    fixtures: Mapping[str, str]
    """Those that the test or its own fixtures name, each with its name in `FIXTURES`."""
    cases: Sequence[Mapping[str, object]]
    """The other arguments, for each call."""
    timeout: float
    outcome: Literal["passed", "failed"] | None = None
    """How it has ended here, if it has run."""


def script(test: Exportable, folder: Path) -> str:
    """`folder` is where it will be saved."""
    spec = test.plan.rank_spec or RankSpec()
    if spec.sanitize:
        raise BadInput("it runs under compute-sanitizer")
    if spec.may_die or spec.hosts > 1:
        raise BadInput(f"it uses {'may_die' if spec.may_die else 'several hosts'}")
    fixtures = [f"{name}={FIXTURES[fixture]}" for name, fixture in test.fixtures.items()]
    words = project_words([test.file])
    literals = Literals(test.module, _strings_in(_source_of(test.file)), words)
    if test.function not in words and literals.secrets.first_in(test.function):
        raise BadInput("its name was made from a value that may be a secret")
    cases = [literals.arguments(case) for case in test.cases]
    referred = {
        node.id
        for case in cases
        for node in ast.walk(ast.parse(f"_({', '.join(case)})"))
        if isinstance(node, ast.Name)
    }
    extract = _extract(test, referred - {"_", "os"})
    callee = test.function
    if test.owner or test.steps:
        callee = "run_test"
        extract.definitions.append(
            calling.function(test.function, test.arguments, test.owner, test.steps)
        )
    if "import pytest" in extract.imports and extract.of_pytest == {"raises"}:
        extract.imports = [line for line in extract.imports if line != "import pytest"]
        extract.definitions.insert(0, calling.RAISES)
    imported = {line.split()[1].partition(".")[0] for line in extract.imports if line[0] == "i"}
    if clashes := extract.names & (_OWN_NAMES | set(_IMPORTS)) - imported:
        raise BadInput(f"it defines {clashes.pop()}, a name that the script needs")
    timer = f"faulthandler.dump_traceback_later({test.timeout:g}, exit=True)  # a hang fails too"
    calls = [f"{timer}\n{callee}({', '.join(fixtures + case)})" for case in cases]
    set_up, shared = _set_up(test.plan, spec), _shared(test.plan, spec, extract)
    runner = _RUNNER.format(
        envs=f"[{', '.join(map(literals.variables, spec.envs))}]",
        set_up=indent("\n".join(set_up), "    "),
        calls=indent("\n".join(calls), "    "),
        shared=indent("\n".join(shared), "    "),
        end_seconds=f"{max(test.timeout, _LEAST_SECONDS_TO_END):g}",
        rank_variables=_RANK_VARIABLES if spec.backend else "",
    )
    packages = _packages_in([*extract.imports, *extract.definitions])
    libraries = versions.libraries(test.plan.libraries, packages)
    parts = [*extract.definitions, versions.printing(libraries), runner]
    docstring = _docstring(test, extract.docstring, libraries, literals.secrets)
    imports = _imports(extract.imports, "\n".join(parts), folder)
    return "\n\n\n".join([f"{docstring}\n\n{imports}", *parts])


def _is_an_export(path: Path) -> bool:
    """Its docstring ends with the signature. Other files may quote a script, as a report does."""
    text = start_of(path)
    docstring = text.removeprefix('"""').partition('\n"""')[0]
    return text.startswith('"""') and '"""' not in docstring and docstring.endswith(SIGNATURE)


SCRIPT = OwnFile("an exported script", _is_an_export)


def _source_of(file: Path) -> str:
    with tokenize.open(file) as opened:
        return opened.read()


def _extract(test: Exportable, also: set[str]) -> Extract:
    """The test and its fixtures, some of which may be a conftest's."""
    roots = {test.file: [f"{test.owner.name}.{test.function}" if test.owner else test.function]}
    for step in test.steps:
        if isinstance(step, calling.Hooks):
            also = also.union(step.functions)
        else:
            roots.setdefault(step.file, []).append(step.function)
    package = str(test.module.get("__package__") or "")
    whole = Extract(_source_of(test.file), roots.pop(test.file), also, package)
    for file, names in roots.items():
        part = Extract(_source_of(file), names, (), package)
        imported = set(re.findall(r"\w+", " ".join(set(part.imports) & set(whole.imports))))
        if clashes := part.names & whole.names - imported - {"torch", "pytest"}:
            raise BadInput(f"{file.name} and the test's module both define {clashes.pop()}")
        whole.imports += part.imports
        whole.definitions[:0] = part.definitions
        whole.names |= part.names
        whole.of_pytest |= part.of_pytest
    return whole


def _strings_in(source: str) -> set[str]:
    values = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {value for value in values if isinstance(value, str)}


def _set_up(plan: Plan, spec: RankSpec) -> list[str]:
    lines = []
    if plan.gpu and (spec.backend == "nccl" or "cuda_device" in plan.fixtures):
        index = "0" if plan.gpu.count == 1 else f"rank % {plan.gpu.count}"
        lines.append(f'device = torch.device("cuda", {index})')
        if plan.gpu.count > 1:
            lines.append("torch.cuda.set_device(device)")
    if "process_group" in plan.fixtures:
        device = "device" if spec.backend == "nccl" else 'torch.device("cpu")'
        eager = ", device_id=device" * spec.eager
        lines.append(
            _GROUP.format(backend=spec.backend, ranks=spec.ranks, device=device, eager=eager)
        )
    return lines


def _shared(plan: Plan, spec: RankSpec, extract: Extract) -> list[str]:
    # The script chooses its port and its store when it runs.
    topology = Topology.on_this_host(spec.ranks, spec.ranks, 0, Path())
    variables = topology.variables_of_host() | of_network(topology) if spec.backend else {}
    lines = [f"shared = {json.dumps(variables, indent=4)}"]
    code = "\n".join(extract.definitions)
    hosts_its_own = re.search(r"""tcp://|MASTER_PORT["']\] = """, code)
    needs_a_port = "MASTER_PORT" in code or "process_group" not in plan.fixtures
    if spec.backend and needs_a_port and not hosts_its_own:
        lines.append(_AGENT_STORE)
    if "shared_tmp_path" in plan.fixtures:
        lines.append('Path(folder, "shared").mkdir()')
    return lines


def _docstring(test: Exportable, own: str, libraries: Mapping[str, str], secrets: Secrets) -> str:
    of_bug = []
    if bug := test.plan.bug:
        of_bug.append(secrets.hide_known(without_credentials(bug.url)))
        if bug.hazard:
            of_bug.append(f"WARNING: {secrets.hide(bug.hazard)}")
    ended = test.outcome or "was not run. It was exported"
    seen = f"The test {ended} on {versions.in_words(libraries)}."
    seen = fill(seen, 100, break_on_hyphens=False)
    text = "\n\n".join(filter(None, [own, *of_bug, seen, SIGNATURE]))
    return '"""' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'


def _imports(of_test: list[str], code: str, folder: Path) -> str:
    lines = {*of_test, *(f"import {name}" for name in _IMPORTS), "from pathlib import Path"}
    lines |= {line for sign, line in _ON_DEMAND.items() if sign in code}
    blocks: list[list[str]] = [[], [], []]
    for line in sorted(lines, key=lambda line: (line.startswith("from"), line)):
        package = line.split()[1].partition(".")[0]
        blocks[(package != "__future__") + (package not in sys.stdlib_module_names)].append(line)
    named = _packages_in([*of_test, code])
    paths = [
        f"sys.path.insert(0, str(Path(__file__).parent / {os.path.relpath(root, folder)!r}))"
        for root in dict.fromkeys(filter(None, map(_root_in_project, named)))
        if root != folder.resolve()
    ]
    blocks.insert(2, paths)
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _packages_in(code: Sequence[str]) -> list[str]:
    return re.findall(r"(?m)^\s*(?:from|import) (\w+)", "\n".join(code))


def _root_in_project(package: str) -> Path | None:
    """The folder from which pytest imports a module of the project that is not installed."""
    here = Path.cwd().resolve()
    for entry in map(Path, sys.path):
        is_there = (entry / package).is_dir() or (entry / f"{package}.py").is_file()
        if is_there and package not in sys.stdlib_module_names:
            is_own = entry.resolve().is_relative_to(here) and not entry.name.endswith("-packages")
            return entry.resolve() if is_own else None
    return None
