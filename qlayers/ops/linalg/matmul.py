"""The matrix product, for the whole toolbox: batched, with operands that may be transposed, conjugated or real."""

import math

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime import plan
from qlayers.runtime.autograd import run
from qlayers.runtime.library import register
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.record import Buffer, Operand, Operation, Work
from qlayers.runtime.tensors import certain, contract

_EQUATION = "...ij,...jk->...ik"
_TINY = 2**13  # multiply-adds, below which torch's own call costs the host less


def formula(left: Tensor, right: Tensor) -> Tensor:
    """The result has the left operand's dtype."""
    if left.is_complex() != right.is_complex():
        right = right.real if right.is_complex() else torch.complex(right, torch.zeros_like(right))
    return contract(_EQUATION, left, right)


def work(batch: int, rows: int, terms: int, columns: int, parts: int = 2) -> Work:
    """An entry has one part, or two if it is complex."""
    entries = batch * parts * (terms * (rows + columns) + rows * columns)
    return Work((2 * parts - 1) * batch * rows * terms * columns, entries, 0, batch)


MATMUL = register(
    Operation(
        "matmul",
        formula,
        operands={
            "left": Operand("batch rows terms", operands.KETS, strided=True),
            "right": Operand("batch terms columns", operands.KETS, strided=True),
        },
        results={"result": Buffer("batch rows columns", lambda dtype: dtype)},
        work=work,
        follows_precision=False,
    )
)


def _in_few_calls(left: Tensor, right: Tensor) -> Tensor:
    """`einsum` puts a dozen views around its product, and autograd visits each."""
    if left.dtype != right.dtype or not (left.is_complex() or autocast_dtype(left.device.type) is None):
        return formula(left, right)
    if right.ndim == 2:
        return left @ right
    (*ours, rows, terms), (*theirs, _, columns) = left.shape, right.shape
    shared = len(theirs)
    while shared and theirs[shared - 1] == 1:
        shared -= 1
    if len(ours) != len(theirs) or ours[:shared] != theirs[:shared]:
        return formula(left, right)
    if ours == theirs and len(ours) == 1:
        return torch.bmm(left, right)
    batch, height = math.prod(theirs), math.prod(ours[shared:]) * rows
    found = torch.bmm(left.reshape(batch, height, terms), right.reshape(batch, terms, columns))
    return found.view(*ours, rows, columns)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` in the operands' own precision. A batch axis that only one has joins its rows or columns."""
    if right.is_complex() and not left.is_complex():
        return matmul(right.mT, left.mT).mT
    if plan.counts_calls(left):
        return _in_few_calls(left, right)
    if (
        not left.is_cpu
        or left.dtype not in operands.KETS
        or certain(left.numel() * right.numel() <= _TINY * left.shape[-1])
    ):
        return left @ right if left.is_complex() and right.is_complex() and right.ndim == 2 else formula(left, right)
    (*ours, rows, terms), (*theirs, _, columns) = left.shape, right.shape
    if not theirs:
        return run(MATMUL, left.reshape(1, math.prod(ours) * rows, terms), right[None]).view(*ours, rows, columns)
    axes = max(len(ours), len(theirs))
    ours, theirs = [1] * (axes - len(ours)) + ours, [1] * (axes - len(theirs)) + theirs
    only_ours = [axis for axis in range(axes) if theirs[axis] == 1]
    only_theirs = [axis for axis in range(axes) if theirs[axis] != 1 and ours[axis] == 1]
    shared = [axis for axis in range(axes) if theirs[axis] != 1 and ours[axis] != 1]
    batch = [ours[axis] for axis in shared]
    height, width = [*[ours[axis] for axis in only_ours], rows], [*[theirs[axis] for axis in only_theirs], columns]
    order = [*shared, *only_ours, *only_theirs, axes, axes + 1]
    first = left.reshape(*ours, rows, terms).permute(order).reshape(math.prod(batch), math.prod(height), terms)
    second = right.reshape(*theirs, terms, columns).mT.permute(order).reshape(math.prod(batch), math.prod(width), terms)
    found = run(MATMUL, first, second.mT).view(*batch, *height, *width)
    places = [*shared, *only_ours, axes, *only_theirs, axes + 1]
    return found.permute([places.index(axis) for axis in range(axes + 2)])


def rows_times(rows: Tensor, matrices: Tensor) -> Tensor:
    """Rows `[..., N]` times matrices `[..., N, M]`."""
    if matrices.ndim == 2 and rows.ndim > 1 and plan.counts_calls(rows):
        return matmul(rows, matrices)
    return matmul(rows.unsqueeze(-2), matrices).squeeze(-2)
