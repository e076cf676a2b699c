"""The draft of a test that calls one recorded op."""

from __future__ import annotations

import keyword
from dataclasses import replace

from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.calls import Argument, Constant, Device, Float, Op, Opaque, Tensor
from pytest_cudarepro._replay import op_changes, tensors
from pytest_cudarepro._replay.draft import Draft
from pytest_cudarepro._writing.repro_file import Marker
from pytest_cudarepro._writing.values import as_code

_GPU = "cuda_device"
_NAMES_IN_USE = ("torch", "float", _GPU)


def draft(op: Op, *, with_control: bool = False) -> Draft:
    """The op's draft. Its control makes the same call on tensors with nothing odd in them."""
    body = _Body(op)
    shrunk = call_text.op(op)
    if oddities := "; ".join(call_text.oddities(op)):
        shrunk += f", where {oddities}"
    holds_values = any(tensor.values or tensor.extremes for tensor in op_changes.tensors_of(op))
    plain = Draft(
        marker=Marker("cuda_isolated"),
        fixture=_GPU if body.uses_gpu else "",
        imports=frozenset([tensors.IMPORT]),
        body=tuple(body.lines),
        calls=(len(body.lines) - 1,),
        shrunk=shrunk,
        holds_values=holds_values,
    )
    if not with_control:
        return plain
    control = tuple(_Body(op_changes.tamed(op)).lines)
    if holds_values:
        return replace(plain, control=control, control_name="harmless_values")
    return replace(plain, control=control, control_name="ordinary_tensors")


class _Body:
    """The body of a test: the lines that build an op's tensors, and last the line that calls it."""

    def __init__(self, op: Op) -> None:
        self.lines: list[str] = []
        self.uses_gpu = False
        arguments = []
        for position, (name, value) in enumerate(op.arguments.items()):
            code = self._argument(_variable_for(name), value)
            if position < op.positional:
                arguments.append(code)
            elif keyword.iskeyword(name):  # such as `from`
                arguments.append(f"**{{{as_code(name)}: {code}}}")
            else:
                arguments.append(f"{name}={code}")
        self.lines.append(f"{_callee(op)}({', '.join(arguments)})")

    def _argument(self, variable: str, value: Argument) -> str:
        """The argument's expression. A tensor is first built in lines of its own, as `variable`."""
        match value:
            case tuple():
                members = []
                for position, member in enumerate(value):
                    members.append(self._argument(f"{variable}{position}", member))
                return f"[{', '.join(members)}]"
            case Tensor() | Opaque():
                tensor = tensors.dense(value)
                self.lines += tensors.statements(variable, tensor, _GPU)
                if tensor.device == "cuda":
                    self.uses_gpu = True
                return variable
            case Device("cuda"):
                self.uses_gpu = True
                return _GPU
            case Device(device_type):
                return as_code(device_type)
            case Float(text):
                return as_code(float(text))
            case Constant(name):
                return f"torch.{name}"
        return as_code(value)


def _variable_for(argument: str) -> str:
    if argument in ("self", "input"):
        return "tensor"
    if keyword.iskeyword(argument) or argument in _NAMES_IN_USE:
        return f"{argument}_"
    return argument


def _callee(op: Op) -> str:
    # A keyword cannot follow a dot. torch then picks the overload by the arguments.
    if op.overload == "default" or keyword.iskeyword(op.overload):
        return f"torch.ops.{op.name}"
    return f"torch.ops.{op.name}.{op.overload}"
