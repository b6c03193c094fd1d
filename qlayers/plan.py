"""The cost model that picks the algebra of a measurement.

Costs are in real multiply-adds of a matrix product, forward plus backward. The smaller terms stand for the passes
around the products.
"""

import math

import torch

from qlayers.backends.operations import Operands

FAMILIES = ("measure_mixture", "measure_matrix")


def factored_cost(batch: int, tokens: int, dim: int, operators: int) -> int:
    """Measure every ket: three complex products of three real ones each, and the amplitudes between them."""
    return batch * tokens * operators * (9 * dim + 150)


def dense_cost(batch: int, dim: int, operators: int) -> int:
    """Multiply packed matrices by packed projectors, which are made on the fly whatever the batch."""
    return dim * dim * (3 * batch * operators + 20 * operators + 100 * batch)


def packed_cost(batch: int, tokens: int, dim: int, operators: int) -> int:
    return 5 * batch * tokens * dim * dim + dense_cost(batch, dim, operators)


def applied_cost(batch: int, dim: int, operators: int) -> int:
    """Apply each matrix to the vectors."""
    return batch * dim * (dim * (5 * operators + 100) + 200 * operators)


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
