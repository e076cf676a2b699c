"""The ways in which torch offers each collective. A form takes a rank's input and its `Seat`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as autograd

from pytest_cudarepro.testing import Refusal

from . import definitions as is_a
from .case import laid_out


@dataclass(frozen=True, kw_only=True)
class Form:
    name: str
    definition: is_a.Definition
    call: Callable
    draws: tuple
    is_in_place: bool

    @property
    def family(self):
        """`plain`, `functional` or `autograd`."""
        return self.name.partition("_")[0]


FORMS = []
OUTPUT, GRADIENT, DIM = "output_layout", "gradient_layout", "dim"


def form(definition, *draws, in_place=False):
    def add(call):
        all_draws = (*definition.draws, *draws)
        name = call.__name__
        FORMS.append(
            Form(name=name, definition=definition, call=call, draws=all_draws, is_in_place=in_place)
        )
        return call

    return add


def _twice(results):
    """The first of the results for the same input twice, after a check that they agree."""
    first, second = results
    return torch.where(first == second, first, torch.full_like(first, 99))


def _for_a_message_like(x, seat):
    """It has the input's layout. Were only one of the two refused, the other call would wait."""
    if seat.size == 1:
        raise Refusal("a rank cannot send to itself")
    return laid_out(seat.output(), seat.layout_of(seat.position))


def _needs(module, name):
    if not hasattr(module, name):
        raise Refusal(f"this torch has no {name}")
    return getattr(module, name)


# torch.distributed.


@form(is_a.ALL_REDUCE, in_place=True)
def plain_all_reduce(x, seat):
    dist.all_reduce(x, seat.op, seat.group)
    return x


@form(is_a.ALL_REDUCE, in_place=True)
def plain_all_reduce_async(x, seat):
    dist.all_reduce(x, seat.op, seat.group, async_op=True).wait()
    return x


@form(is_a.ALL_REDUCE, in_place=True)
def plain_all_reduce_coalesced(x, seat):
    both = [x, x.clone()]
    dist.all_reduce_coalesced(both, seat.op, seat.group)
    return _twice(both)


@form(is_a.REDUCE, in_place=True)
def plain_reduce(x, seat):
    dist.reduce(x, seat.root, seat.op, seat.group)
    return x


@form(is_a.BROADCAST, in_place=True)
def plain_broadcast(x, seat):
    dist.broadcast(x, seat.root, seat.group)
    return x


@form(is_a.ALL_GATHER, OUTPUT)
def plain_all_gather(x, seat):
    outputs = seat.outputs()
    dist.all_gather(outputs, x, seat.group)
    return torch.cat(outputs)


@form(is_a.ALL_GATHER, OUTPUT)
def plain_all_gather_into_tensor(x, seat):
    output = seat.whole_output()
    dist.all_gather_into_tensor(output, x, seat.group)
    return output


@form(is_a.ALL_GATHER)
def plain_all_gather_into_stack(x, seat):
    output = torch.stack(seat.outputs())
    dist.all_gather_into_tensor(output, x, seat.group)
    return output.flatten(0, 1)


@form(is_a.ALL_GATHER, OUTPUT)
def plain_all_gather_coalesced(x, seat):
    outputs = [[seat.output(), seat.output()] for _ in seat.members]
    dist.all_gather_coalesced(outputs, [x, x], seat.group)
    return torch.cat(list(map(_twice, outputs)))


@form(is_a.GATHER, OUTPUT)
def plain_gather(x, seat):
    outputs = seat.outputs()
    dist.gather(x, outputs if seat.is_root else None, seat.root, seat.group)
    return torch.cat(outputs)


@form(is_a.GATHER, OUTPUT)
def plain_gather_into_tensor(x, seat):
    output = seat.whole_output()
    _needs(dist, "gather_into_tensor")(x, output if seat.is_root else None, seat.root, seat.group)
    return output


@form(is_a.SCATTER, OUTPUT)
def plain_scatter(x, seat):
    output = seat.output()
    dist.scatter(output, seat.shares(x) if seat.is_root else None, seat.root, seat.group)
    return output


@form(is_a.REDUCE_SCATTER, OUTPUT)
def plain_reduce_scatter(x, seat):
    output = seat.output()
    dist.reduce_scatter(output, seat.shares(x), seat.op, seat.group)
    return output


@form(is_a.REDUCE_SCATTER, OUTPUT)
def plain_reduce_scatter_tensor(x, seat):
    output = seat.output()
    dist.reduce_scatter_tensor(output, x, seat.op, seat.group)
    return output


@form(is_a.ALL_TO_ALL, OUTPUT)
def plain_all_to_all(x, seat):
    outputs = seat.outputs()
    dist.all_to_all(outputs, seat.shares(x), seat.group)
    return torch.cat(outputs)


@form(is_a.ALL_TO_ALL, OUTPUT)
def plain_all_to_all_single(x, seat):
    output = seat.whole_output()
    dist.all_to_all_single(output, x, group=seat.group)
    return output


@form(is_a.UNEQUAL_ALL_TO_ALL, OUTPUT)
def plain_all_to_all_unequal(x, seat):
    received, sent = seat.splits()
    output = seat.output(sum(received))
    dist.all_to_all_single(output, x, received, sent, seat.group)
    return output


@form(is_a.SHIFT, in_place=True)
def plain_send_and_receive(x, seat):
    output = _for_a_message_like(x, seat)
    calls = [
        lambda: dist.send(x, seat.neighbour(1), seat.group),
        lambda: dist.recv(output, seat.neighbour(-1), seat.group),
    ]
    for call in calls if seat.position else reversed(calls):
        call()
    return output


@form(is_a.SHIFT, in_place=True)
def plain_batch_isend_irecv(x, seat):
    output = _for_a_message_like(x, seat)
    # A batch that is refused halfway would spoil the next, so let the plain calls refuse first.
    plain_send_and_receive(x, seat)
    send = dist.P2POp(dist.isend, x, seat.neighbour(1), seat.group)
    receive = dist.P2POp(dist.irecv, output, seat.neighbour(-1), seat.group)
    for work in dist.batch_isend_irecv([send, receive]):
        work.wait()
    return output


# torch.distributed._functional_collectives, which DTensor and torch.compile call.


@form(is_a.ALL_REDUCE, GRADIENT)
def functional_all_reduce(x, seat):
    return functional.all_reduce(x, seat.case.reduction, seat.group)


@form(is_a.ALL_REDUCE, GRADIENT)
def functional_all_reduce_coalesced(x, seat):
    return _twice(functional.all_reduce_coalesced([x, x.clone()], seat.case.reduction, seat.group))


@form(is_a.BROADCAST, GRADIENT)
def functional_broadcast(x, seat):
    return functional.broadcast(x, seat.root_position, seat.group)


@form(is_a.ALL_GATHER, DIM, GRADIENT)
def functional_all_gather(x, seat):
    return functional.all_gather_tensor(x, seat.dim, seat.group)


@form(is_a.ALL_GATHER, DIM, GRADIENT)
def functional_all_gather_autograd(x, seat):
    return functional.all_gather_tensor_autograd(x, seat.dim, seat.group)


@form(is_a.ALL_GATHER, GRADIENT)
def functional_all_gather_coalesced(x, seat):
    return _twice(functional.all_gather_into_tensor_coalesced([x, x.clone()], seat.group))


@form(is_a.REDUCE_SCATTER, DIM, GRADIENT)
def functional_reduce_scatter(x, seat):
    return functional.reduce_scatter_tensor(x, seat.case.reduction, seat.dim, seat.group)


@form(is_a.REDUCE_SCATTER, DIM, GRADIENT)
def functional_reduce_scatter_autograd(x, seat):
    return functional.reduce_scatter_tensor_autograd(x, seat.case.reduction, seat.dim, seat.group)


@form(is_a.REDUCE_SCATTER, DIM, GRADIENT)
def functional_reduce_scatter_coalesced(x, seat):
    both, dims = [x, x.clone()], [seat.dim] * 2
    return _twice(
        functional.reduce_scatter_tensor_coalesced(both, seat.case.reduction, dims, seat.group)
    )


@form(is_a.ALL_TO_ALL, GRADIENT)
def functional_all_to_all(x, seat):
    return functional.all_to_all_single(x, None, None, seat.group)


@form(is_a.UNEQUAL_ALL_TO_ALL, GRADIENT)
def functional_all_to_all_unequal(x, seat):
    return functional.all_to_all_single(x, *seat.splits(), seat.group)


@form(is_a.UNEQUAL_ALL_TO_ALL, GRADIENT)
def functional_all_to_all_autograd(x, seat):
    return functional.all_to_all_single_autograd(x, *seat.splits(), seat.group)


@form(is_a.SHIFT, GRADIENT)
def functional_permute(x, seat):
    targets = [(position + 1) % seat.size for position in range(seat.size)]
    return functional.permute_tensor(x, targets, seat.group)


# torch.distributed.nn.functional.


@form(is_a.ALL_REDUCE, GRADIENT)
def autograd_all_reduce(x, seat):
    return autograd.all_reduce(x, seat.op, seat.group)


@form(is_a.REDUCE, GRADIENT)
def autograd_reduce(x, seat):
    return autograd.reduce(x, seat.root, seat.op, seat.group)


@form(is_a.BROADCAST, GRADIENT)
def autograd_broadcast(x, seat):
    return autograd.broadcast(x, seat.root, seat.group)


@form(is_a.ALL_GATHER, GRADIENT)
def autograd_all_gather(x, seat):
    return torch.cat(autograd.all_gather(x, seat.group))


@form(is_a.GATHER, GRADIENT)
def autograd_gather(x, seat):
    return torch.cat(autograd.gather(x, seat.root, seat.group))


@form(is_a.SCATTER, GRADIENT)
def autograd_scatter(x, seat):
    return autograd.scatter(seat.shares(x), seat.root, seat.group)


@form(is_a.REDUCE_SCATTER, OUTPUT, GRADIENT)
def autograd_reduce_scatter(x, seat):
    return autograd.reduce_scatter(seat.output(), seat.shares(x), seat.op, seat.group)


@form(is_a.ALL_TO_ALL, OUTPUT, GRADIENT)
def autograd_all_to_all(x, seat):
    return torch.cat(autograd.all_to_all(seat.outputs(), seat.shares(x), seat.group))


@form(is_a.UNEQUAL_ALL_TO_ALL, OUTPUT, GRADIENT)
def autograd_all_to_all_single(x, seat):
    received, sent = seat.splits()
    return autograd.all_to_all_single(seat.output(sum(received)), x, received, sent, seat.group)
