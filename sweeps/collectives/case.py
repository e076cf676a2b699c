"""One example of a collective: what is drawn, and the tensors that each rank makes of it."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
]
LAYOUTS = ["contiguous", "offset", "transposed", "channels_last", "strided", "conjugated"]
INPUT_LAYOUTS = [*LAYOUTS, "expanded"]
REDUCTIONS = ["sum", "avg", "max", "min", "product", "band", "bor", "bxor", "premul_sum"]
GROUPS = ["world", "without_rank_0", "first_and_last"]
FACTOR = 0.5
"""That of `premul_sum`."""
_VALUES = torch.tensor([-4, -2, -1, 1, 2, 3, 5])
"""Sums and products of four of these are exact in every dtype."""


@dataclass(frozen=True, kw_only=True)
class Case:
    shape: tuple
    """That of one rank's share. An input that is split has this for each rank of the group."""
    dtype: torch.dtype
    layout: str
    group: str
    last_ranks_layout: str | None = None
    """That of the last rank's input, where it differs from the others'."""
    output_layout: str = "contiguous"
    gradient_layout: str | None = None
    """That of the output's gradient, or None for no backward pass."""
    reduction: str = "sum"
    root: int = 0
    dim: int = 0

    @property
    def is_inexact(self):
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def has_gradients(self):
        return self.gradient_layout is not None and self.is_inexact


def members_of(group, world_size):
    if group == "without_rank_0":
        return list(range(1, world_size))
    if group == "first_and_last":
        return [0, world_size - 1]
    return list(range(world_size))


def values(shape, dtype, position):
    """In each place, every position in the group has another value, so that none ties."""
    index = torch.randint(len(_VALUES), shape, generator=torch.Generator().manual_seed(0))
    picked = _VALUES[(index + position) % len(_VALUES)]
    if dtype == torch.bool:
        return picked % 2 == 0
    if dtype.is_complex:
        return picked.to(dtype) + 1j * (picked % 3)
    return picked.to(dtype)


def laid_out(tensor, layout):
    """A copy with the same values. An `expanded` one has the first row in all its rows."""
    if layout == "expanded":
        return tensor[:1].clone().expand(tensor.shape)
    if layout == "conjugated":
        return tensor.conj().clone().conj()
    if layout == "offset":
        room = tensor.new_zeros(tensor.numel() + 3)[3:].view(tensor.shape)
    elif layout == "strided":
        room = tensor.new_zeros(*tensor.shape, 2)[..., 0]
    elif layout == "transposed":
        room = tensor.new_zeros(tensor.shape[::-1]).permute(*reversed(range(tensor.ndim)))
    elif layout == "channels_last" and tensor.ndim == 4:
        room = torch.zeros_like(tensor, memory_format=torch.channels_last)
    else:
        room = tensor.new_zeros(tensor.shape)
    return room.copy_(tensor)


@dataclass(frozen=True)
class Seat:
    """A rank's view of a case: what a form needs in order to make its call."""

    case: Case
    members: list
    position: int
    """This rank's, within the group."""
    group: object = None
    device: object = "cpu"

    @property
    def size(self):
        return len(self.members)

    @property
    def root_position(self):
        return self.case.root % self.size

    @property
    def root(self):
        """Its global rank."""
        return self.members[self.root_position]

    @property
    def is_root(self):
        return self.position == self.root_position

    @property
    def dim(self):
        """It is negative if the case's is."""
        count = len(self.case.shape)
        return self.case.dim % count - count * (self.case.dim < 0)

    @property
    def op(self):
        if self.case.reduction == "premul_sum":
            return dist._make_nccl_premul_sum(FACTOR)
        return getattr(dist.ReduceOp, self.case.reduction.upper())

    def neighbour(self, step):
        return self.members[(self.position + step) % self.size]

    def output(self, rows=None):
        """A tensor to receive one share, or so many rows."""
        first, *rest = self.case.shape
        shape = (first if rows is None else rows, *rest)
        unlikely = torch.full(shape, 99, dtype=self.case.dtype, device=self.device)
        return laid_out(unlikely, self.case.output_layout)

    def outputs(self):
        return [self.output() for _ in self.members]

    def whole_output(self):
        return self.output(self.size * self.case.shape[0])

    def shares(self, tensor):
        """The input as a list, each of whose tensors has the input's layout."""
        layout = self.layout_of(self.position)
        shares = tensor.tensor_split(self.size)
        if layout == "expanded":
            return list(shares)
        return [laid_out(share, layout) for share in shares]

    def layout_of(self, position):
        if position == self.size - 1:
            return self.case.last_ranks_layout or self.case.layout
        return self.case.layout

    def rows_sent(self, source):
        """Unequal splits of an input for each rank. One of them is empty."""
        rows = [self.case.shape[0]] * self.size
        if self.size > 1:
            rows[source] += rows[source - 1]
            rows[source - 1] = 0
        return rows

    def splits(self):
        """The rows that this rank receives from each, and those that it sends to each."""
        received = [self.rows_sent(source)[self.position] for source in range(self.size)]
        return received, self.rows_sent(self.position)
