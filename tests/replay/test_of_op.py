"""The shrinker, on real ops that raise. Those that crash need ranks, and are in test_captures.py."""

import pytest

from pytest_cudarepro._facts.calls import Constant, Device, Float, Op, Opaque, Tensor
from pytest_cudarepro._replay import of_op, tensors
from pytest_cudarepro._replay.draft import CannotReplay
from pytest_cudarepro._util.privacy import secrets_in


def op(name, overload="default", positional=None, **arguments):
    if positional is None:
        positional = len(arguments)
    return Op(f"aten.{name}", overload, arguments, positional)


def error_of(draft, lines):
    try:
        exec("\n".join([*draft.imports, *lines]), {})
    except (IndexError, RuntimeError) as error:
        return str(error)
    return None


class InThisProcess:
    """Runs each draft here, and accepts it if its error has these words."""

    def __init__(self, words):
        self.words = words
        self.tried = []
        self.accepted = []

    def attempt(self, draft, *, needs_control=False):
        self.tried.append(draft)
        if self.words not in (error_of(draft, draft.body) or ""):
            return False
        if needs_control and error_of(draft, draft.control):
            return False
        self.accepted.append(draft)
        return True


def shrunk(recorded, words):
    runner = InThisProcess(words)
    of_op.shrink(recorded, runner)
    return runner.accepted[-1]


def test_an_index_keeps_the_table_that_it_just_misses():
    indices = Tensor("int64", (2, 3), values=(3, 49, 7, 0, 50, 12))
    recorded = op("embedding", weight=Tensor("float32", (50, 16)), indices=indices)
    draft = shrunk(recorded, "index out of range")
    assert draft.body == (
        "weight = torch.ones(50, 1)",
        "indices = torch.tensor([[50]])",
        "torch.ops.aten.embedding(weight, indices)",
    )
    assert draft.control[1] == "indices = torch.full((1, 1), 49)"
    assert (draft.control_name, draft.calls, draft.holds_values) == ("harmless_values", (2,), True)


@pytest.mark.parametrize(
    ("recorded", "words", "expected", "control_name"),
    [
        pytest.param(
            op("mm", self=Tensor("float32", (32, 20), strides=(1, 32)), mat2=Tensor("float32", (24, 64))),
            "cannot be multiplied",
            ["tensor = torch.ones(1, 2)", "mat2 = torch.ones(1, 1)"],
            "",
            id="sizes that differ stay different",
        ),
        pytest.param(
            op("add", "Tensor", self=Tensor("float32", (3,), values=(4, 5, 6)), other=Tensor("float32", (4,))),
            "must match",
            ["tensor = torch.ones(3)", "other = torch.ones(2)"],
            "",
            id="values that do not matter go",
        ),
        pytest.param(
            op("view", self=Tensor("float32", (6, 10), strides=(1, 6)), size=(-1,)),
            "not compatible",
            ["tensor = torch.ones(8).as_strided((2, 2), (1, 6))"],
            "ordinary_tensors",
            id="strides that matter stay",
        ),
        pytest.param(
            op("multinomial", self=Tensor("float32", (40, 90), extremes=((3599, "nan"), (5, 0.25))), num_samples=1),
            "probability tensor",
            ['tensor = torch.tensor([[float("nan")]])'],
            "harmless_values",
            id="a NaN moves into the corner",
        ),
        pytest.param(
            op("index_select", self=Tensor("float32", (9,)), dim=0, index=Tensor("int64", (300,), extremes=((200, -4), (7, 0)))),
            "out of",
            ["tensor = torch.ones(1)", "index = torch.tensor([-4])"],
            "harmless_values",
            id="the least value is to blame",
        ),
        pytest.param(
            op("reshape", self=Tensor("float32", (12, 5)), shape=(12, 7)),
            "is invalid for input",
            ["tensor = torch.ones(1, 1)", "torch.ops.aten.reshape(tensor, [1, 7])"],
            "",
            id="a list of sizes shrinks too",
        ),
    ],
)  # fmt: skip
def test_what_is_left(recorded, words, expected, control_name):
    draft = shrunk(recorded, words)
    assert list(draft.body[: len(expected)]) == expected
    assert draft.control_name == control_name


def test_an_op_that_does_not_fail_is_tried_once():
    runner = InThisProcess("any error")
    of_op.shrink(op("neg", self=Tensor("float32", (8, 8))), runner)
    assert (len(runner.tried), runner.accepted) == (1, [])


def test_a_huge_tensor_is_halved_before_it_is_tried():
    draft = of_op.first_draft(op("neg", self=Tensor("float32", (4, tensors.MOST_ELEMENTS))))
    assert draft.body[0] == f"tensor = torch.ones(4, {tensors.MOST_ELEMENTS // 4})"


@pytest.mark.parametrize(
    ("recorded", "call", "fixture"),
    [
        (
            op("full", positional=2, size=(2,), fill_value=Float("-inf"), dtype=Constant("half")),
            'torch.ops.aten.full([2], float("-inf"), dtype=torch.half)',
            "",
        ),
        (
            op("ones", positional=1, size=(), device=Device("cuda")),
            "torch.ops.aten.ones([], device=cuda_device)",
            "cuda_device",
        ),
        (
            op("cat", tensors=(Tensor("int8", (1,)), Tensor("int8", (1,), "cuda"))),
            "torch.ops.aten.cat([tensors0, tensors1])",
            "cuda_device",
        ),
        (
            op("random_", "from", 1, self=Tensor("int8", (1,)), **{"from": 0, "to": None}),
            'torch.ops.aten.random_(tensor, **{"from": 0}, to=None)',
            "",
        ),
        (
            op("_assert_async", "msg", self=Tensor("bool", ()), assert_msg='cuda_device") #'),
            """torch.ops.aten._assert_async.msg(tensor, 'cuda_device") #')""",
            "",
        ),
    ],
    ids=["constants", "device", "list", "keywords", "text"],
)
def test_how_an_op_is_called(recorded, call, fixture):
    draft = of_op.first_draft(recorded)
    assert (draft.body[-1], draft.fixture) == (call, fixture)


@pytest.mark.parametrize(
    ("recorded", "reason"),
    [
        (Op("mylib.kernel", "default", {}, 0), "with torch alone"),
        (op("from_file", filename="weights"), "with torch alone"),
        (op("normal_", generator=Opaque("a generator")), "a generator, which is not recorded"),
        (op("neg", self=Tensor("int8", (2,), strides=(1,)), x=Tensor("int8", (), "xla")), "xla"),
    ],
)
def test_what_cannot_be_replayed_is_named(recorded, reason):
    with pytest.raises(CannotReplay, match=reason):
        of_op.first_draft(recorded)


def test_a_secret_in_a_message_is_hidden():
    recorded = op("_assert_async", "msg", self=Tensor("bool", ()), assert_msg="refused swordfish")
    hidden = of_op.without_secrets(recorded, secrets_in({"HUB_TOKEN": "swordfish"}))
    error = error_of(draft := of_op.first_draft(hidden), draft.body)
    assert "refused" in error and "swordfish" not in error
