"""Every fused operation at a chosen size, against the reference in double precision."""

import contextlib

import torch

import qlayers
from qlayers import autograd
from qlayers.backends import reference
from qlayers.backends.operations import Operands
from tests.contract.harness import agree, hermitian, kets, ragged_mask

OPERATIONS = ["polar", "embedding", "superpose", "bag", "density", "factored", "packed", "pair", "dense", "applied"]


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def make(operation, batch, tokens, dim, rows, weighting="trace"):
    """Return the name, the operands and the weighting. `rows` is G, or V for tables; `pair` has L by D factors."""
    weights, mask = None if weighting == "norm" else torch.rand(batch, tokens) + 0.1, ragged_mask(batch, tokens)
    if operation in ("polar", "embedding", "superpose", "bag"):
        tables = operation in ("embedding", "bag")
        shape = (rows + 1, dim) if tables else (batch, tokens, dim)
        ids = torch.randint(rows + 1, (batch, tokens)) if tables else None
        name = "polar" if operation in ("polar", "embedding") else "superpose"
        operands = Operands(torch.randn(shape), torch.randn(shape), ids, None if name == "polar" else weights, mask)
        return name, operands, "norm" if weighting == "norm" else "given"
    if operation == "pair":
        return operation, Operands(kets(batch, tokens), kets(batch, dim), vectors=kets(rows, tokens * dim)), "given"
    if operation in ("dense", "applied"):
        return operation, Operands(hermitian(batch, dim), vectors=kets(rows, dim)), "given"
    vectors = None if operation == "density" else kets(rows, dim)
    return operation, Operands(kets(batch, tokens, dim), None, None, weights, mask, vectors), weighting


def check(name, operands, weighting, layout=lambda x: x, **options):
    def fused(*tensors):
        return autograd.run(name, Operands(*(x if x is None else layout(x) for x in tensors)), weighting)

    def formula(*tensors):
        with qlayers.use_backend("reference"), torch.autocast("cpu", enabled=False):
            return reference.FORMULAS[name](Operands(*tensors), weighting)

    return agree(fused, formula, *operands, **options)
