"""One test as a script that needs only torch and the standard library."""

from __future__ import annotations

import ast
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from pytest_cudarepro._catalogue.extraction import Extract
from pytest_cudarepro._catalogue.literals import arguments_as_code
from pytest_cudarepro._errors import BadInput
from pytest_cudarepro._isolation.environment import of_all_ranks
from pytest_cudarepro._plan import Launch, Plan

SIGNATURE = "Exported by pytest-cudarepro. It exits with 0 if the test passes, else with 1."
FIXTURES = {
    "process_group": "group",
    "cuda_device": "device",
    "launch_blocking": "None",
    "shared_tmp_path": 'Path(folder, "shared")',
    "tmp_path": "Path(tempfile.mkdtemp(dir=folder))",
}
"""The fixtures that a script can stand in for."""

_OWN_NAMES = {"ENV_OF_RANKS", "run_rank", "run_all_ranks"}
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
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(run_all_ranks(folder))
"""
_AGENT_STORE = """\
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
_store = torch.distributed.TCPStore(
    host, port, is_master=True, wait_for_workers=False,
    master_listen_fd=listener.detach(), use_libuv=False,
)
shared.update(MASTER_PORT=str(port))
shared.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")"""
_GROUP = """\
torch.distributed.init_process_group(
    "{backend}", init_method=f"file://{{folder}}/store", rank=rank, world_size={ranks}
)
world = torch.distributed.group.WORLD
group = SimpleNamespace(
    rank=rank, world_size={ranks}, backend="{backend}", device={device}, group=world
)"""


@dataclass(frozen=True)
class Exportable:
    source: str
    module: Mapping[str, object]
    function: str
    plan: Plan
    fixtures: Mapping[str, str]
    """The test's arguments that are fixtures, each with its name in `FIXTURES`."""
    cases: Sequence[Mapping[str, object]]
    """The other arguments, for each call."""
    timeout: float


def script(test: Exportable) -> str:
    launch = test.plan.launch or Launch()
    if launch.sanitize:
        raise BadInput("it runs under compute-sanitizer")
    fixtures = [f"{name}={FIXTURES[fixture]}" for name, fixture in test.fixtures.items()]
    cases = [arguments_as_code(case, test.module) for case in test.cases]
    referred = {
        node.id
        for case in cases
        for node in ast.walk(ast.parse(f"_({', '.join(case)})"))
        if isinstance(node, ast.Name)
    }
    extract = Extract(test.source, test.function, referred - {"_"})
    imported = {line.split()[1].partition(".")[0] for line in extract.imports if line[0] == "i"}
    if clashes := extract.names & (_OWN_NAMES | set(_IMPORTS)) - imported:
        raise BadInput(f"it defines {clashes.pop()}, a name that the script needs")
    timer = f"faulthandler.dump_traceback_later({test.timeout:g}, exit=True)  # a hang fails too"
    calls = [f"{timer}\n{test.function}({', '.join(fixtures + case)})" for case in cases]
    set_up, shared = _set_up(test.plan, launch), _shared(test.plan, launch, extract)
    runner = _RUNNER.format(
        envs=[dict(env) for env in launch.envs],
        set_up=indent("\n".join(set_up), "    "),
        calls=indent("\n".join(calls), "    "),
        shared=indent("\n".join(shared), "    "),
        rank_variables='"RANK": str(rank), "LOCAL_RANK": str(rank), ' if launch.backend else "",
    )
    header = f"{_docstring(test.plan, extract.docstring)}\n\n{_imports(extract.imports, runner)}"
    return "\n\n\n".join([header, *extract.definitions, runner])


def _set_up(plan: Plan, launch: Launch) -> list[str]:
    lines = []
    if plan.gpu and (launch.backend == "nccl" or "cuda_device" in plan.fixtures):
        index = "0" if plan.gpu.count == 1 else f"rank % {plan.gpu.count}"
        lines.append(f'device = torch.device("cuda", {index})')
        if plan.gpu.count > 1:
            lines.append("torch.cuda.set_device(device)")
    if "process_group" in plan.fixtures:
        device = "device" if launch.backend == "nccl" else 'torch.device("cpu")'
        lines.append(_GROUP.format(backend=launch.backend, ranks=launch.ranks, device=device))
    return lines


def _shared(plan: Plan, launch: Launch, extract: Extract) -> list[str]:
    variables = of_all_ranks(launch.ranks) if launch.backend else {}
    lines = [f"shared = {json.dumps(variables, indent=4)}"]
    code = "\n".join(extract.definitions)
    hosts_its_own = re.search(r"""tcp://|MASTER_PORT["']\] = """, code)
    needs_a_port = "MASTER_PORT" in code or "process_group" not in plan.fixtures
    if launch.backend and needs_a_port and not hosts_its_own:
        lines.append(_AGENT_STORE)
    if "shared_tmp_path" in plan.fixtures:
        lines.append('Path(folder, "shared").mkdir()')
    return lines


def _docstring(plan: Plan, own: str) -> str:
    bug = plan.bug
    of_bug = [bug.url, bug.hazard and f"WARNING: {bug.hazard}"] if bug else []
    text = "\n\n".join(filter(None, [own, *of_bug, SIGNATURE]))
    return '"""' + text.replace("\\", "\\\\").replace('"""', '\\"\\"\\"') + '\n"""'


def _imports(of_test: list[str], runner: str) -> str:
    lines = {*of_test, *(f"import {name}" for name in _IMPORTS), "from pathlib import Path"}
    lines |= {"from types import SimpleNamespace"} if "SimpleNamespace(" in runner else set()
    lines |= {"import socket"} if "socket.create" in runner else set()
    lines |= {"import torch.nn.attention"} if "torch.nn.attention" in runner else set()
    blocks: list[list[str]] = [[], [], []]
    for line in sorted(lines, key=lambda line: (line.startswith("from"), line)):
        package = line.split()[1].partition(".")[0]
        blocks[(package != "__future__") + (package not in sys.stdlib_module_names)].append(line)
    return "\n\n".join("\n".join(block) for block in blocks if block)
