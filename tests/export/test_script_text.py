"""The text of scripts, which are not run here. tests/commands/test_export.py runs some."""

import ast
import builtins
import math
import symtable

import pytest
import torch
from torch.nn.attention import SDPBackend

from pytest_cudarepro._execution.sweeps.tensor_spec import TensorSpec
from pytest_cudarepro._export.calling import Hooks, OwnFixture
from pytest_cudarepro._export.exportable import Exportable
from pytest_cudarepro._export.script import SCRIPT, script
from pytest_cudarepro._plan.markers import GpuNeeds
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._util.errors import BadInput


@pytest.fixture
def script_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def script_of(source="def test_it(): pass", *, spec=None, gpus=0, fixtures=(), **fields):
        file = tmp_path / "test_it.py"
        file.write_text(source)
        gpu = GpuNeeds(count=gpus) if gpus else None
        test = Exportable(
            file=file,
            function="test_it",
            owner=None,
            plan=Plan(rank_spec=spec, gpu=gpu, fixtures=frozenset(fixtures)),
            fixtures={name: name for name in fixtures},
            timeout=5,
            **{"module": {}, "arguments": [], "steps": [], "cases": [{}], **fields},
        )
        text = script(test, tmp_path)
        assert not undefined_names(text)
        return text

    return script_of


def undefined_names(text):
    module = symtable.symtable(text, "script.py", "exec")
    tables, used = [module], set()
    for table in tables:
        tables += table.get_children()
        used |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    defined = {symbol.get_name() for symbol in module.get_symbols() if symbol.is_local()}
    return used - defined - {"__file__", *dir(builtins)}


def two_ranks(backend, **fields):
    return RankSpec(envs=((), ()), backend=backend, **fields)


STORE = "TORCHELASTIC_USE_AGENT_STORE"


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ({"fixtures": ["tmp_path"]}, "tmp_path=Path(tempfile.mkdtemp(", "LOCAL_RANK"),
        ({"fixtures": ["shared_tmp_path"]}, 'Path(folder, "shared").mkdir()', "import socket"),
        ({"fixtures": ["cuda_device"], "gpus": 1}, 'torch.device("cuda", 0)', "set_device"),
        ({"spec": two_ranks("gloo")}, STORE, "init_process_group"),
        ({"spec": two_ranks("gloo"), "fixtures": ["process_group"]}, '"WORLD_SIZE": "2"', STORE),
        ({"spec": two_ranks("gloo"), "source": "def test_it(): 'tcp://'"}, "LOCAL_RANK", STORE),
        ({"spec": two_ranks("nccl"), "fixtures": ["process_group"], "gpus": 2}, "rank % 2", "device_id"),
        ({"spec": two_ranks("nccl", eager=True), "fixtures": ["process_group"], "gpus": 2}, "device_id=device", '"cpu"'),
        ({"source": "import pytest\ndef test_it(): pytest.raises(KeyError)"}, "class raises", "import pytest"),
        ({"source": "import pytest\ndef test_it(): pytest.raises(KeyError, int)"}, "import pytest", "class raises"),
    ],
)  # fmt: skip
def test_a_script_has_only_the_parts_that_its_test_needs(script_of, options, present, absent):
    text = script_of(**options)
    assert present in text and absent not in text


@pytest.mark.parametrize(
    ("value", "code", "needs"),
    [
        ({"a": (-math.inf,)}, '{"a": (float("-inf"),)}', ""),
        ([torch.half, torch.Size([2])], "[torch.float16, torch.Size([2])]", ""),
        (torch.device("cuda", 1), 'torch.device("cuda:1")', ""),
        (torch.nn.Linear, "torch.nn.Linear", ""),
        (SDPBackend.MATH, "torch.nn.attention.SDPBackend.MATH", "import torch.nn.attention\n"),
        (
            TensorSpec((2,), torch.int8, (1,)),
            "TensorSpec((2,), torch.int8, (1,), 0, torch.contiguous_format)",
            "@dataclass(frozen=True)\nclass TensorSpec:",
        ),
    ],
    ids=["plain", "dtype", "device", "class", "enum", "spec"],
)
def test_a_parameter_is_written_with_what_it_needs(script_of, value, code, needs):
    text = script_of("def test_it(value): pass", cases=[{"value": value}])
    assert f"    test_it(value={code})\n" in text
    extras = ["import torch.nn.attention\n", "@dataclass(frozen=True)\nclass TensorSpec:"]
    assert "".join(extra for extra in extras if extra in text) == needs


def test_fixtures_and_hooks_bring_their_imports(script_of, tmp_path):
    conftest = tmp_path / "conftest.py"
    conftest.write_text("import math\ndef size(request): yield math.ceil(request.param)")
    size = OwnFixture(
        name="size", function="size", file=conftest, arguments=("request",), is_a_generator=True
    )
    hooks = Hooks(set_up=("setup_module", "sys.modules[__name__]"))
    source = "def setup_module(module): pass\ndef test_it(size): pass"
    text = script_of(source, arguments=["size"], steps=[hooks, size])
    assert 'contextmanager(size)(request=SimpleNamespace(param=given.get("size")))' in text


@pytest.mark.parametrize("name", ["run_rank", "call_test", "ENV_OF_RANKS", "time"])
def test_a_name_that_the_script_needs_is_refused(script_of, name):
    with pytest.raises(BadInput, match=f"it defines {name}, a name that the script needs"):
        script_of(f"{name} = 1\ndef test_it(): {name}")


def test_a_module_that_both_import_is_no_clash(script_of):
    text = script_of("import time\nfolder = 1\ndef test_it(): time.sleep(folder)")
    assert text.count("import time\n") == 1


@pytest.mark.parametrize("docstring", ['"""""\nimport os', "ends in \\", "{{ 7 * 7 }}"], ids=ascii)
def test_the_docstring_stays_text_and_marks_an_export(script_of, tmp_path, docstring):
    text = script_of(f"{docstring!r}\ndef test_it(): pass")
    assert ast.get_docstring(ast.parse(text)).startswith(f"{docstring}\n\nThe test was not run.")
    (tmp_path / "out.py").write_text(text)
    assert SCRIPT.recognises(tmp_path / "out.py")
