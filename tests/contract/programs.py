"""Random programs: a source of states, a few pools and maps, and a reader.

Each step is written three times: in qlayers, on dense matrices, and on rows X `[..., R, D]` with ρ = Σ_r x_r x_r†.
The last two are plain torch. A program draws its tensors once, so it can be run in each of the three ways.
"""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import kets
from tests.contract.test_toolbox import channel, matrix_kron, trace_of_product


class Step(NamedTuple):
    """Each way takes the state so far, unless the step is a source, and then the tensors."""

    name: str
    tensors: list
    ours: Callable
    dense: Callable
    rows: Callable | None


class Shape(NamedTuple):
    batch: tuple
    dims: tuple  # of two subsystems
    rank: int  # the number of rows

    @property
    def dim(self):
        return self.dims[0] * self.dims[1]


def matrix_of(rows):
    return textbook.complex_(rows.mT @ rows.conj())


def trace_of(rho):
    return rho.diagonal(0, -2, -1).real.sum(-1)


def squares(z):
    return (z * z.conj()).real


def mixed_rows(x, weights):
    return textbook.complex_(textbook.unit(x)) * (weights / weights.sum(-1, True)).sqrt()[..., None]


def _mixture(draw, shape):
    make = draw.choice([kets, kets, torch.randn])
    tensors = [make(*shape.batch, shape.rank, shape.dim), torch.rand(*shape.batch, shape.rank) + 0.1]
    return Step("mixture", tensors, F.mix, lambda *xs: matrix_of(mixed_rows(*xs)), mixed_rows), shape


def _shared_kets(draw, shape):
    tensors = [kets(*[1] * len(shape.batch), shape.rank, shape.dim), torch.rand(*shape.batch, shape.rank) + 0.1]
    return Step("shared kets", tensors, F.mix, lambda *xs: matrix_of(mixed_rows(*xs)), mixed_rows), shape


def _products(draw, shape):
    def rows(x, y):
        return textbook.unit(textbook.kron(x, y)) / shape.rank**0.5

    tensors = [kets(*shape.batch, shape.rank, dim) for dim in shape.dims]
    step = Step("products", tensors, lambda *xs: F.mix(F.tensor_product(*xs)), lambda *xs: matrix_of(rows(*xs)), rows)
    return step, shape


def _matrices(draw, shape):
    matrices = matrix_of(kets(*shape.batch, 3, shape.dim)) / (3 * shape.dim)
    return Step("matrices", [matrices], ql.DensityMatrix.from_dense, lambda x: (x + x.mH) / 2, None), shape


def _channel(draw, shape):
    count, own = draw.choice([1, 1, 2, 3]), draw.choice([(), (), shape.batch[-1:]])
    kraus = kets(*own, count, shape.dim, shape.dim) / (count * shape.dim) ** 0.5

    def rows(x, kraus):
        return (x[..., None, :, :] @ kraus.mT).flatten(-3, -2)

    return Step("channel", [kraus], F.apply_channel, channel, rows), shape._replace(rank=shape.rank * count)


def _local_gate(draw, shape):
    def whole(gate):
        return torch.kron(torch.eye(shape.dims[0], dtype=gate.dtype), gate)

    return Step(
        "local gate",
        [kets(shape.dims[1], shape.dims[1]) / shape.dims[1] ** 0.5],
        lambda rho, gate: F.evolve(rho, gate, dims=shape.dims, on=1),
        lambda rho, gate: whole(gate) @ rho @ whole(gate).mH,
        lambda x, gate: x @ whole(gate).mT,
    ), shape


def _partial_trace(draw, shape):
    return Step(
        "partial trace",
        [],
        lambda rho: F.partial_trace(rho, shape.dims, 1),
        lambda rho: rho.unflatten(-1, shape.dims).unflatten(-3, shape.dims).diagonal(0, -4, -2).sum(-1),
        lambda x: x.unflatten(-1, shape.dims).flatten(-3, -2),
    ), shape._replace(dims=(1, shape.dims[1]), rank=shape.rank * shape.dims[0])


def _tensor_product(draw, shape):
    return Step(
        "tensor product",
        [kets(2)],
        F.tensor_product,
        lambda rho, ket: matrix_kron(rho, textbook.outer(textbook.unit(ket))),
        lambda x, ket: textbook.kron(x, textbook.unit(ket)),
    ), shape._replace(dims=(shape.dim, 2))


def _sum(draw, shape):
    def rows(x, other, share):
        added = (textbook.unit(other) * share.sqrt()[..., None])[..., None, :]
        return torch.cat([x, added.expand(*x.shape[:-2], 1, -1)], -2)

    return Step(
        "sum",
        [kets(shape.dim), torch.rand(shape.batch) + 0.1],
        lambda rho, other, share: rho + share * ql.DensityMatrix.from_state(other),
        lambda rho, other, share: rho + share[..., None, None] * textbook.outer(textbook.unit(other)),
        rows,
    ), shape._replace(rank=shape.rank + 1)


def _index(draw, shape):
    picks = torch.randint(shape.batch[0], (draw.choice([1, 3, 2 * shape.batch[0]]),))
    step = Step("index", [], *[lambda state: state[picks]] * 3)
    return step, shape._replace(batch=(len(picks), *shape.batch[1:]))


def _reshape(draw, shape):
    batch = shape.batch[::-1]
    plain = [lambda x: x.reshape(*batch, *x.shape[-2:])] * 2
    return Step("reshape", [], lambda rho: rho.reshape(*batch), *plain), shape._replace(batch=batch)


def _pooled_matrices(rho, weights):
    """Mixtures, with weights `[n, L]`, of the states along the last batch axis."""
    total = torch.einsum("nl,...lij->...nij", weights.to(rho.dtype), rho)
    return total / trace_of(total)[..., None, None]


def _pooled_rows(x, weights):
    kept, picks = weights.topk(_most_tokens(weights))
    taken = (x[..., picks, :, :] * kept.sqrt()[..., None, None]).flatten(-3, -2)
    return taken / squares(taken).sum((-2, -1), True).sqrt()


def _most_tokens(weights):
    return int((weights > 0).sum(-1).max())


def _pooled_shape(shape, weights):
    return shape._replace(batch=(shape.batch[0], len(weights)), rank=shape.rank * _most_tokens(weights))


def _fixed_pool(name, ours, weights, shape):
    plain = [functools.partial(way, weights=weights) for way in (_pooled_matrices, _pooled_rows)]
    return Step(name, [], ours, *plain), _pooled_shape(shape, weights)


def _mix(draw, shape):
    weights = torch.rand(draw.choice([1, 2, shape.batch[-1]]), shape.batch[-1]) + 0.1
    step = Step("mix", [weights], lambda rho, w: F.mix(rho[:, None], w[None]), _pooled_matrices, _pooled_rows)
    return step, _pooled_shape(shape, weights)


def _windows(draw, shape):
    length, window = shape.batch[-1], draw.choice([2, 3])
    weights = torch.ones(length, length).triu().tril(window - 1)
    return _fixed_pool("windows", lambda rho: F.mix(rho, window=window), weights, shape)


def _sets(draw, shape):
    (count, length), cut = shape.batch, (shape.batch[1] + 1) // 2
    starts = torch.tensor([0, cut][: 1 + (cut < length)])
    offsets = (torch.arange(count)[:, None] * length + starts).flatten()
    weights = ((torch.arange(length) >= cut) == (starts > 0)[:, None]).float()
    return _fixed_pool("sets", lambda rho: F.mix(rho.reshape(-1), offsets=offsets).reshape(count, -1), weights, shape)


def _measure(draw, shape):
    return Step(
        "measure",
        [kets(draw.choice([1, 5, 40]), shape.dim)],
        F.measure,
        lambda rho, v: ((textbook.unit(v).conj() @ rho) * textbook.unit(v)).real.sum(-1),
        lambda x, v: squares(x @ textbook.unit(v).mH).sum(-2),
    )


def _diagonal(draw, shape):
    return Step("diagonal", [], F.measure, lambda rho: rho.diagonal(0, -2, -1).real, lambda x: squares(x).sum(-2))


def _expectation(draw, shape):
    return Step(
        "expectation",
        [matrix_of(kets(2, 3, shape.dim))],
        F.expectation,
        lambda rho, a: (rho.flatten(-2) @ (a + a.mH).mT.flatten(-2).mT).real / 2,
        lambda x, a: ((x[..., None, :, :] @ a.mT) * x.conj()[..., None, :, :]).real.sum((-2, -1)),
    )


def _overlap(draw, shape):
    return Step(
        "overlap",
        [kets(*shape.batch[-1:], 2, shape.dim)],
        lambda rho, y: F.overlap(rho, ql.DensityMatrix.from_factors(y)),
        lambda rho, y: trace_of_product(rho, matrix_of(y)),
        lambda x, y: squares(x @ y.mH).sum((-2, -1)),
    )


def _purity(draw, shape):
    return Step(
        "purity", [], F.purity, lambda rho: squares(rho).sum((-2, -1)), lambda x: squares(x @ x.mH).sum((-2, -1))
    )


def _to_dense(draw, shape):
    return Step("to_dense", [], lambda rho: rho.to_dense(), lambda rho: rho, matrix_of)


SOURCES = _mixture, _mixture, _shared_kets, _products, _matrices
LINKS = _channel, _local_gate, _partial_trace, _tensor_product, _sum, _index, _reshape, _mix, _windows, _sets
READERS = _measure, _measure, _diagonal, _expectation, _overlap, _purity, _to_dense


class Program:
    """States over two batch axes. No step lets the matrices grow past `most_entries`."""

    def __init__(self, seed, batches, dims, ranks, most_entries):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        step, shape = draw.choice(SOURCES)(draw, Shape(draw.choice(batches), draw.choice(dims), draw.choice(ranks)))
        self.steps, self.has_rows = [step], step.rows is not None
        for _ in range(draw.randrange(6)):
            step, after = draw.choice(LINKS)(draw, shape)
            if after.batch[0] * after.batch[1] * after.dim**2 <= most_entries:
                self.steps.append(step)
                shape, self.has_rows = after, self.has_rows and after.rank <= after.dim
        self.steps.append(draw.choice(READERS)(draw, shape))
        self.tensors = [x for step in self.steps for x in step.tensors]

    def __str__(self):
        return ", ".join(step.name for step in self.steps)

    def way(self, name):
        def run(*tensors):
            remaining, state = iter(tensors), ()
            for step in self.steps:
                state = (getattr(step, name)(*state, *[next(remaining) for _ in step.tensors]),)
            return state[0]

        return run
