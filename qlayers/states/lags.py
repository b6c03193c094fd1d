"""Measuring h_t = K h_{t−1} K† + ρ_t with no matrix formed, by pulling the vectors back through time.

⟨v|h_t|v⟩ = Σ_n ⟨v_n|ρ_{t−n}|v_n⟩ with v_n = K†ⁿ v, and the whole batch shares the v_n.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from qlayers.ops.linalg.matmul import MATMUL, matmul
from qlayers.ops.sequence.delay import DELAY
from qlayers.runtime import plan
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.record import Operation, Sizes
from qlayers.runtime.tensors import expand
from qlayers.states import channels, pure
from qlayers.states.density import DensityMatrix

_BLOCKS = (1, 2, 3, 4, 5, 7, 10, 16)


def _product(rows: int, dim: int) -> list[tuple[Operation, Sizes]]:
    return [(MATMUL, {"batch": 1, "rows": rows, "terms": dim, "columns": dim})]


@plan.remembered
def cheapest(
    tokens: Sequence[int], kets: int | None, dim: int, operators: int, device: torch.device
) -> tuple[int, float]:
    """The best width for `measure`, and its cost. A block of so many lags is one call, and runs past the last step."""
    *batch, length = tokens
    best, least = length, math.inf
    for blocks in _BLOCKS:
        width = -(-length // blocks)
        sizes = {"batch": math.prod(batch), "tokens": (length + width) // 2, "terms": width, "operators": operators}
        block = [*channels.measuring([*batch, sizes["tokens"]], kets, dim, width * operators), (DELAY, sizes)]
        cost = plan.cost_of(block, device) * -(-length // width)
        if cost > least:
            break
        best, least = width, cost
    start = channels.measuring([1], 1, dim, length * operators)
    return best, least + plan.cost_of([*_product(length * operators, dim), *_product(0, dim) * 4, *start], device)


def cost_of_small_steps(length: int, device: torch.device) -> float:
    """What `cheapest` leaves out: the lengths of the vectors, and the calls of each doubling in their orbit."""
    return plan.cost_of_calls(device, fused=3, launches=12 * int(length).bit_length())


@plan.remembered
def _should_square(calls_saved: int, dim: int, device: torch.device) -> bool:
    return plan.cost_of(_product(dim, dim), device) < calls_saved * plan.cost_of(_product(0, 0), device)


def _orbit(vectors: Tensor, matrix: Tensor, count: int) -> Tensor:
    """The rows times each of the first `count` powers of the matrix, `[count, G, D]`."""
    found, done, stride = [vectors.unsqueeze(0)], 1, 1
    while done < count:
        found.append(matmul(found[-1] if done + stride <= count else found[-1][: count - done], matrix))
        done += stride
        if done == 2 * stride and _should_square((count - done) // done, matrix.shape[0], matrix.device):
            found, matrix, stride = [torch.cat(found)], matmul(matrix, matrix), done
    return torch.cat(found)


def _take(values: Tensor, steps: Tensor, own: int) -> Tensor:
    """Pick steps `[..., S]` of each sequence of values `[..., T]` that have so many further axes."""
    batch, length = steps.shape[:-1], values.shape[-1 - own]
    rows = steps + length * torch.arange(math.prod(batch), device=steps.device).view(*batch, 1)
    return values.flatten(0, -1 - own).index_select(0, rows.flatten()).unflatten(0, steps.shape)


def measure(
    start: DensityMatrix, operator: Tensor, inputs: DensityMatrix, mask: Tensor | None, vectors: Tensor, width: int
) -> Tensor:
    """`[..., T, G]` for unit vectors. With a mask, the inputs have its shape and are zero under it."""
    length = inputs.batch_shape[-1]
    if mask is not None:  # the steps that count close ranks
        order = (~mask).to(torch.uint8).argsort(dim=-1, stable=True)
        inputs = inputs._map_batch(lambda x, own: _take(x, order, own))
    pulled = _orbit(vectors, operator.conj(), length + 1)
    squares = pure.token_sizes(pulled, None, "norm").square()

    def along(states: DensityMatrix, vectors: Tensor) -> Tensor:
        return states._measure(vectors.flatten(0, 1)).unflatten(-1, vectors.shape[:2])

    total = along(start, pulled) * squares  # after no step, one step and so on
    widths = [*[min(width, length - lag) for lag in range(0, length, width)], 1]
    for lag, block, scales in zip(range(0, length, width), pulled.split(widths), squares.split(widths), strict=False):
        found = along(inputs[..., : length - lag] if lag else inputs, block)
        total = total + pad(run_in_any_precision(DELAY, found, scales), (0, 0, lag + 1, 0))
    if mask is None:
        return total[..., 1:, :].contiguous()
    return _take(expand(total, mask.shape[:-1], 2), mask.cumsum(-1), 1)
