"""The cost model that picks the algebra of a measurement.

Costs are forward plus backward, in about the time of one multiply-add of a matrix product. The constants are a least
squares fit to the native kernels' times at 130 random shapes. GPUs use them too, though they were not fitted there.
"""

import math

import torch

from qlayers.backends.operations import Operands

FAMILIES = ("measure_mixture", "measure_matrix")


def _padded(size: int) -> int:
    return (size + 15) // 16 * 16  # a product computes whole vectors


def factored_cost(batch: int, tokens: int, dim: int, operators: int) -> float:
    """Measure every ket: three complex products, and the amplitudes between them."""
    products = 3.4 * (dim * _padded(operators) + 2 * operators * _padded(dim))
    return batch * tokens * (products + 170 * operators + 160 * dim + 7900) + 550 * operators * dim


def dense_cost(batch: int, dim: int, operators: int) -> float:
    """Multiply packed matrices by packed projectors, which must be made however small the batch is."""
    return dim * dim * (_padded(operators) * (3.8 * batch + 100) + 130 * batch + 220)


def packed_cost(batch: int, tokens: int, dim: int, operators: int) -> float:
    """Form each packed matrix, then measure it as a dense one."""
    mixing = tokens * (4.3 * dim * _padded(dim) + 280 * dim + 5100) + 60 * dim * _padded(dim) + 190 * operators
    return batch * mixing + dense_cost(batch, dim, operators)


def applied_cost(batch: int, dim: int, operators: int) -> float:
    """Apply each matrix to the vectors."""
    return batch * (operators * (6.6 * dim * _padded(dim) + 110 * dim + 4100) + 130 * dim * dim)


def _example(size: int | torch.SymInt) -> int:
    """A size, or the example behind a dynamic one. Either algebra is right, so the choice needs no guard."""
    return size if isinstance(size, int) else size.node.hint or 64


def resolve(name: str, operands: Operands) -> str:
    """Name the cheapest operation of a family. An operation's own name comes back as it is."""
    if name not in FAMILIES or operands.vectors is None:
        return name
    *leading, tokens, dim = [_example(size) for size in operands.state.shape]
    batch, operators = math.prod(leading), _example(operands.vectors.shape[0])
    if name == "measure_matrix":
        return "applied" if applied_cost(batch, dim, operators) < dense_cost(batch, dim, operators) else "dense"
    cheaper = packed_cost(batch, tokens, dim, operators) < factored_cost(batch, tokens, dim, operators)
    return "packed" if cheaper else "factored"
