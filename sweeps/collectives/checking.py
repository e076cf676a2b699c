"""Running one case of one form in the ranks, and comparing it with the collective's definition."""

import functools
import re
from dataclasses import replace

import torch
import torch.distributed as dist

from pytest_cudarepro._oracle import differences
from pytest_cudarepro._oracle.agreement import ECHO, Agreement
from pytest_cudarepro._oracle.errors import WrongGradient, WrongOutput, WrongShape
from pytest_cudarepro.testing import Refusal

from ..known import name_in_events
from .case import GROUPS, Seat, laid_out, members_of, values
from .known_bugs import KNOWN

_WORDS_OF_REFUSAL = re.compile(
    r"contiguous|dense|unresolved conjugated|cannot use|unrecognized reduce_op"
    r"|invalid scalar type|invalid reduce operation|unconvertible nccl type",
    re.IGNORECASE,
)


def check(form, case, process_group):
    __tracebackhide__ = True
    cases = [case]
    if case.last_ranks_layout:
        # A refusal costs new ranks unless all make it, so each layout is first tried on all.
        layouts = (case.layout, case.last_ranks_layout)
        cases[:0] = [replace(case, layout=layout, last_ranks_layout=None) for layout in layouts]
    try:
        for one in cases:
            _check(form, one, process_group)
    except Exception as error:
        # Only the root sees some of the arguments, and it may rightly refuse those.
        if _is_a_refusal(error):
            raise Refusal(str(error)) from error
        raise


def _check(form, case, process_group):
    __tracebackhide__ = True
    world, rank = range(process_group.world_size), process_group.rank
    members = members_of(case.group, len(world))
    group = _groups(process_group.group)[case.group]
    seats = [Seat(case, members, position) for position in range(len(members))]
    name_in_events(KNOWN.met_by(form, seats[0], process_group.backend))
    wanted = _Definition(form, seats)
    bystanders = set(world) - set(members)
    agreement = Agreement(world, bystanders=bystanders, is_also_a_refusal=_is_a_refusal)
    with agreement.step("the call"):
        if rank in members:
            seat = Seat(case, members, members.index(rank), group, process_group.device)
            x, result = _check_forward(form, seat, wanted)
    with agreement.step("the backward pass"):
        if rank in members and case.has_gradients:
            _check_backward(x, result, seat, wanted)


def _check_forward(form, seat, wanted):
    __tracebackhide__ = True
    given = wanted.inputs[seat.position].detach()
    x = laid_out(given.to(seat.device), seat.layout_of(seat.position))
    result = form.call(x.requires_grad_(seat.case.has_gradients), seat)
    _compare("the result", result, wanted.results[seat.position], WrongOutput)
    if not form.is_in_place:
        _compare("the input after the call", x, given, WrongOutput)
    return x, result


def _check_backward(x, result, seat, wanted):
    __tracebackhide__ = True
    if not result.requires_grad:
        raise Refusal("the result has no gradient")
    weights = laid_out(wanted.weights[seat.position].to(seat.device), seat.case.gradient_layout)
    [gradient] = torch.autograd.grad(result, x, weights)
    _compare("the gradient", gradient, wanted.gradients[seat.position], WrongGradient)


class _Definition:
    """The inputs of all ranks of the group, with the results and gradients that they must get."""

    def __init__(self, form, seats):
        case, size = seats[0].case, len(seats)
        shape = list(case.shape)
        if form.definition.splits_its_input:
            shape[seats[0].dim] *= size
        self.inputs = []
        for position, seat in enumerate(seats):
            own = laid_out(values(shape, case.dtype, position), seat.layout_of(position))
            self.inputs.append(own.clone().requires_grad_(case.has_gradients))
        self.results = [form.definition.result(self.inputs, seat) for seat in seats]
        if case.has_gradients:
            self._differentiate(case)

    def _differentiate(self, case):
        some_result = next(result for result in self.results if result is not None)
        self.weights, total = [], 0
        for position, result in enumerate(self.results):
            if result is None:  # it is unspecified, so nothing may depend on it
                self.weights.append(torch.zeros_like(some_result))
                continue
            weights = laid_out(values(result.shape, case.dtype, position + 2), case.gradient_layout)
            self.weights.append(weights)
            total = total + (result * weights.conj()).real.sum()
        self.gradients = torch.autograd.grad(total, self.inputs, materialize_grads=True)


def _compare(name, got, wanted, error):
    __tracebackhide__ = True
    if wanted is None:
        return
    got = got.detach().cpu().clone()  # which waits for a functional collective
    if difference := differences.of_form(got, wanted):
        raise WrongShape(f"{name} {difference}")
    if difference := differences.of_values(got, wanted, [], list):
        raise error(f"{name} {difference}")


def _is_a_refusal(error):
    is_an_echo = str(error).startswith(ECHO)
    is_of_torch = isinstance(error, RuntimeError | ValueError) and not is_an_echo
    return is_of_torch and bool(_WORDS_OF_REFUSAL.search(str(error)))


@functools.cache
def _groups(world):
    """Every rank must make every group, in the same order."""
    return {name: dist.new_group(members_of(name, world.size())) for name in GROUPS[1:]} | {
        "world": world
    }
