"""Parts of composite systems."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import known, squared_norm
from qlayers.states import Dense, DensityMatrix, ProductState, Reduced, State, local, pure
from qlayers.states.density import as_density
from qlayers.states.weighted import from_rows


def _integers(name: str, values: object) -> list[Any]:
    if not isinstance(values, (tuple, list, range)) or not all([hasattr(value, "__index__") for value in values]):
        raise TypeError(f"{name} must be a sequence of ints, got {values!r}")
    return [value if isinstance(value, (int, torch.SymInt)) else operator.index(value) for value in values]


def checked_dims(dims: Sequence[int], dim: int) -> list[int]:
    dims = _integers("dims", dims)
    if not dims or any([size < 1 for size in dims]) or math.prod(dims) != dim:
        raise ValueError(f"dims must be positive and multiply to {dim}, the dimension of the state, got {dims}")
    return dims


def checked_positions(name: str, value: int | Sequence[int], count: int) -> list[int]:
    given = _integers(name, [value] if isinstance(value, (int, numbers.Integral)) else value)
    positions = [position % count for position in given]
    if any([not -count <= position < count for position in given]) or len(set(positions)) < len(positions):
        raise ValueError(f"{name} must list positions in dims, 0 to {count - 1}, each at most once, got {given}")
    return positions


@entry
def partial_trace(state: State, dims: Sequence[int], keep: int | Sequence[int]) -> DensityMatrix:
    """Trace some subsystems out. Kets are reshaped and products lose factors; the whole ρ is never formed.

    Args:
        state: a pure state `[..., D]` or a `DensityMatrix` `[..., D, D]`.
        dims: the dimension of each subsystem, first slowest as in `torch.kron`; their product is D.
        keep: the positions in `dims` of the subsystems to keep, in the order that they are to have.

    Returns:
        A `DensityMatrix` of the kept subsystems.

    Example:
        >>> bell = torch.tensor([1.0, 0.0, 0.0, 1.0])
        >>> partial_trace(bell, dims=(2, 2), keep=[0]).to_dense().real
        tensor([[0.5000, 0.0000],
                [0.0000, 0.5000]])
    """
    rho = as_density("state", state)
    sizes = checked_dims(dims, rho.shape[-1])
    kept = checked_positions("keep", keep, len(sizes))
    return rho._transform(lambda tokens: _trace_out(tokens, sizes, kept), True)


def _trace_out_of_matrices(matrices: Tensor, dims: list[int], keep: list[int]) -> Tensor:
    batch, left = matrices.shape[:-2], list(range(len(dims)))
    blocks = matrices.unflatten(-1, dims).unflatten(len(batch), dims)
    for traced in local.others(dims, keep):
        axis = len(batch) + left.index(traced)
        blocks = blocks.diagonal(0, axis, axis + len(left)).sum(-1)
        left.remove(traced)
    order, dim = [len(batch) + left.index(position) for position in keep], math.prod([dims[i] for i in keep])
    return blocks.permute([*range(len(batch)), *order, *[axis + len(keep) for axis in order]]).reshape(*batch, dim, dim)


def _trace_out(rho: DensityMatrix, dims: list[int], keep: list[int]) -> DensityMatrix:
    if rho.num_kets is None:
        return Dense(_trace_out_of_matrices(rho._matrices(), dims, keep))
    rows, weights = rho._rows()
    if isinstance(rows, ProductState) and keep:
        blocks = [rows.factors[ours] for ours, _ in pure.common_blocks(rows.dims, dims)]
        if len(blocks) == len(dims):  # each subsystem is made of whole factors
            for traced in [factor for position, block in enumerate(blocks) if position not in keep for factor in block]:
                weights = weights * squared_norm(traced)
            return from_rows(pure.product_of([factor for position in keep for factor in blocks[position]]), weights)
    kets, sides = pure.written_out(rows), (math.prod(dims[: len(keep)]), math.prod(dims[len(keep) :]))
    if keep == list(range(len(keep))) and known(sides[0] <= sides[1]):
        return Reduced(kets.unflatten(-1, sides), weights, rho._is_true)
    pieces = local.regrouped(kets, dims, local.others(dims, keep), keep)
    return from_rows(pieces.flatten(-3, -2), weights.unsqueeze(-1).expand(*weights.shape, pieces.shape[-2]).flatten(-2))
