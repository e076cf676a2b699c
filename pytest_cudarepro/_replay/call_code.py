"""The body of a test in which each rank makes one recorded collective, send or receive."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from pytest_cudarepro._facts.calls import Call, Opaque, Tensor
from pytest_cudarepro._replay import tensors
from pytest_cudarepro._replay.draft import CannotReplay
from pytest_cudarepro._util.text import ranks_by_value
from pytest_cudarepro._writing.values import as_code

RankCalls = Mapping[int, Call | None]
"""What each rank of a test calls. A rank that makes no call has None."""
Runs = tuple[tuple[Tensor | Opaque, int], ...]
"""A call's inputs or outputs: each layout, with the number of tensors in a row that have it."""

FIXTURE = "process_group"
REDUCTIONS = ("AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
"""The reductions that a name is enough for. A pre-multiplied sum also has a factor."""
_IMPORT = "import torch.distributed as dist"
_GPU = f"{FIXTURE}.device"


class Form(Enum):
    """How a collective takes its inputs, or its outputs."""

    NONE = auto()
    ONE = auto()
    """One piece."""
    LIST = auto()
    """A list with a piece for each member of the group."""
    JOINED = auto()
    """One tensor, in which the pieces of all members are joined."""


FORMS = {
    "all_gather": (Form.ONE, Form.LIST),
    "all_gather_into_tensor": (Form.ONE, Form.JOINED),
    "all_reduce": (Form.ONE, Form.NONE),
    "all_to_all": (Form.LIST, Form.LIST),
    "all_to_all_single": (Form.JOINED, Form.JOINED),
    "barrier": (Form.NONE, Form.NONE),
    "broadcast": (Form.ONE, Form.NONE),
    "gather": (Form.ONE, Form.LIST),
    "gather_into_tensor": (Form.ONE, Form.JOINED),
    "monitored_barrier": (Form.NONE, Form.NONE),
    "recv": (Form.NONE, Form.ONE),
    "reduce": (Form.ONE, Form.NONE),
    "reduce_scatter": (Form.LIST, Form.ONE),
    "reduce_scatter_tensor": (Form.JOINED, Form.ONE),
    "scatter": (Form.LIST, Form.ONE),
    "send": (Form.ONE, Form.NONE),
}
"""For each function of torch.distributed, the form of its inputs and that of its outputs."""


def forms_of(call: Call) -> tuple[Form, Form]:
    if call.name not in FORMS:
        raise CannotReplay(f"the collective {call.name} is not known")
    return FORMS[call.name]


@dataclass(frozen=True, kw_only=True)
class Body:
    """The lines of a test, with the import statements that they need."""

    lines: tuple[str, ...]
    calls: tuple[int, ...]
    """The lines that have the calls, counted from 0."""
    imports: frozenset[str]


def body(calls: RankCalls) -> Body:
    """Code that makes the group, and then has one branch for the ranks that make each call."""
    made = {rank: call for rank, call in calls.items() if call}
    lines = []
    if not all(call.group.is_default for call in made.values()):
        lines.append("group = dist.new_group()")

    imports = {_IMPORT}
    statements = {}
    for rank, call in made.items():
        tensor_arguments = _tensor_arguments(rank, call)
        if tensor_arguments:
            imports.add(tensors.IMPORT)
        arguments = tensor_arguments + _options(call)
        statements[rank] = f"dist.{call.name}({', '.join(arguments)})"

    places = []
    branches = ranks_by_value(statements)
    do_all_call = len(made) == len(calls)
    for position, (statement, ranks) in enumerate(branches.items()):
        is_for_the_rest = do_all_call and position == len(branches) - 1
        if is_for_the_rest and position == 0:
            lines.append(statement)
        elif is_for_the_rest:
            lines += ["else:", f"    {statement}"]
        elif position == 0:
            lines += [f"if {_is_among(ranks)}:", f"    {statement}"]
        else:
            lines += [f"elif {_is_among(ranks)}:", f"    {statement}"]
        places.append(len(lines) - 1)
    return Body(lines=tuple(lines), calls=tuple(places), imports=frozenset(imports))


def _is_among(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"{FIXTURE}.rank == {ranks[0]}"
    return f"{FIXTURE}.rank in {as_code(tuple(ranks))}"


def _tensor_arguments(rank: int, call: Call) -> list[str]:
    input_form, output_form = forms_of(call)
    inputs = _tensors(call.inputs, input_form)
    outputs = _tensors(call.outputs, output_form)
    is_root = rank == call.peer
    # Only the root passes what is gathered, or what is to be scattered.
    if call.name in ("gather", "gather_into_tensor"):
        arguments = [inputs]
        if is_root:
            arguments.append(outputs)
    elif call.name == "scatter" and not is_root:
        arguments = [outputs]
    else:
        arguments = [outputs, inputs]
    return [argument for argument in arguments if argument is not None]


def _tensors(runs: Runs, form: Form) -> str | None:
    """The expression for a call's inputs or outputs, or None if it has none."""
    if not runs or form is Form.NONE:
        return None
    layouts = [(tensors.dense(layout), count) for layout, count in runs]
    elements = sum(tensors.elements(tensor) * count for tensor, count in layouts)
    if elements > tensors.MOST_ELEMENTS:
        raise CannotReplay("its tensors are too large to try")
    if form is not Form.LIST:
        first_tensor, _ = layouts[0]
        return tensors.expression(first_tensor, _GPU)
    lists = []
    for tensor, count in layouts:
        code = tensors.expression(tensor, _GPU)
        if count > 1:
            lists.append(f"[{code} for _ in range({count})]")
        else:
            lists.append(f"[{code}]")
    return " + ".join(lists)


def _options(call: Call) -> list[str]:
    options = []
    if call.peer is not None:
        if call.name in ("broadcast", "scatter", "recv"):
            options.append(f"src={call.peer}")
        else:
            options.append(f"dst={call.peer}")
    if call.output_splits:
        options.append(f"output_split_sizes={as_code(list(call.output_splits))}")
    if call.input_splits:
        options.append(f"input_split_sizes={as_code(list(call.input_splits))}")
    if call.reduction in REDUCTIONS:
        options.append(f"op=dist.ReduceOp.{call.reduction}")
    if call.tag:
        options.append(f"tag={call.tag}")
    if not call.group.is_default:
        options.append("group=group")
    return options
