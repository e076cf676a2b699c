"""The steps of a comparison. After each, the ranks agree on how it went."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.distributed.tensor import DTensor

from pytest_cudarepro._compat import dtensor_api
from pytest_cudarepro._oracle import differences, operands
from pytest_cudarepro._oracle.agreement import Agreement
from pytest_cudarepro._oracle.errors import CannotCompare, WrongGradient, WrongOutput, WrongShape
from pytest_cudarepro._oracle.evaluation import Evaluation, Named
from pytest_cudarepro._oracle.reference import Reference


def compare(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    *,
    backward: bool,
    refused: tuple[type[Exception], ...],
) -> None:
    __tracebackhide__ = True
    inputs, as_arguments = dtensor_api.named_leaves(arguments, "inputs")
    mesh = operands.mesh_of(inputs)
    if mesh.get_coordinate() is None:  # this rank has no part in it
        return
    agreement = Agreement(
        mesh.mesh.flatten().tolist(), is_also_a_refusal=lambda error: isinstance(error, refused)
    )
    differentiated = operands.to_differentiate(inputs) if backward else []

    def call(leaves: Named) -> Any:
        __tracebackhide__ = True
        return function(*as_arguments(leaves))

    wholes = _whole_inputs(inputs, agreement)
    with agreement.step("the function"):
        reference = Reference(call, wholes, differentiated)
    with agreement.step("the function"):
        ranks = Evaluation(call, inputs, differentiated=differentiated, changed=reference.changed)
        _check_forms(ranks.outputs, reference.outputs)
        if stray := [name for name in ranks.changed if name not in reference.changed]:
            raise WrongOutput(f"the ranks write to {stray[0]}, but one process does not")
    with agreement.step("gathering the outputs"):
        _check_values(ranks.gather(), reference, WrongOutput)
    if not differentiated:
        return
    with agreement.step("the backward pass"):
        gradients = ranks.differentiate()
        _check_forms(gradients, reference.gradients)
    with agreement.step("gathering the gradients"):
        whole_gradients = {name: operands.gathered(one) for name, one in gradients.items()}
        _check_values(whole_gradients, reference, WrongGradient)


def _whole_inputs(inputs: Named, agreement: Agreement) -> Named:
    __tracebackhide__ = True
    with agreement.step("checking the inputs"):
        for name, value in inputs.items():
            if isinstance(value, DTensor) and (misfit := operands.misfit(value)):
                raise CannotCompare(f"the placements of {name} do not fit it: it {misfit}")
    wholes = {name: operands.as_in_one_process(value) for name, value in inputs.items()}
    if not agreement.is_shared(operands.checksum(list(wholes.values()))):
        raise CannotCompare(
            "the ranks were given different inputs, so there is no one process to compare with;"
            " a plain tensor, and each replica of a DTensor, must be the same on all ranks"
        )
    return wholes


def _check_forms(got: Named, wanted: Named) -> None:
    __tracebackhide__ = True
    if got.keys() != wanted.keys():
        raise WrongShape(f"the ranks give {', '.join(got)}, but one process {', '.join(wanted)}")
    for name, value in got.items():
        difference = differences.of_form(value, wanted[name])
        if difference is None and isinstance(value, DTensor):
            difference = operands.misfit(value)
        if difference:
            raise WrongShape(f"{name} {difference}")


def _check_values(got: Named, reference: Reference, error: type[AssertionError]) -> None:
    __tracebackhide__ = True
    for name, value in got.items():
        if difference := reference.difference(name, value):
            raise error(difference)
