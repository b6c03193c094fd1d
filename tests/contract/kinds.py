"""Every kind of state, built by qlayers and as a textbook's dense matrix from the same tensors.

Each has the batch shape [2, 3] and the dimension 6 = 2 * 3.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import kets, ragged_mask

BATCH, DIMS, DIM = (2, 3), (2, 3), 6


class Kind(NamedTuple):
    build: Callable
    textbook: Callable
    inputs: Callable


def projector(x):
    return textbook.complex_(textbook.outer(textbook.unit(x)))


def gated(x, y, gate):
    return textbook.unit(textbook.kron(x, y) * gate.flatten())


def hermitian_part(matrix):
    return (matrix + matrix.mH) / 2


def mix_matrices(rho, weights, mask):
    total = (torch.where(mask, weights, 0)[..., None, None] * rho).sum(-3)
    trace = total.diagonal(0, -2, -1).real.sum(-1)[..., None, None]
    return torch.where(trace == 0, 0, total / torch.where(trace == 0, 1, trace))


def in_windows(states, weights, mask, window, mix=textbook.mix):
    """One mixture after another, as the papers' code makes them."""
    axis = mask.ndim - 1
    if not isinstance(window, int):
        return torch.stack([in_windows(states, weights, mask, length, mix) for length in window], axis + 1)

    def cut(x, start):
        return x[(*[slice(None)] * axis, slice(start, start + window))] if torch.is_tensor(x) else x

    return torch.stack([mix(cut(states, t), cut(weights, t), cut(mask, t)) for t in range(mask.shape[-1])], axis)


def positive(*shape):
    return textbook.mix(kets(*shape[:-1], shape[-1] + 2, shape[-1]))


def weighted(*tokens):
    mask = ragged_mask(*tokens)
    mask[..., :2] = True
    mask[(-1,) * (len(tokens) - 1)] = len(tokens) == 1  # one state is zero
    return torch.rand(tokens) + 0.1, mask


def factors(*tokens):
    """Two factors, of which the first is shared by the tokens of the last axis."""
    return kets(*tokens[:-1], 1, 2), kets(*tokens, 3)


_LAYERS = {window: ql.ComplexEmbeddingMixture(1, 1, 0, window=window, device="meta") for window in (None, 2)}


def words(amplitude, phase, ids, *rest, window=None, **options):
    layer = _LAYERS[window]
    return torch.func.functional_call(layer, {"amplitude": amplitude, "phase": phase}, (ids, *rest), options)


def looked_up(amplitude, phase, ids):
    return textbook.polar(amplitude[ids], phase[ids]) * (ids != 0)[..., None]


def table_and_ids(*tokens):
    ids = torch.randint(7, tokens)
    ids[..., :2] = torch.tensor([5, 3])
    return torch.randn(7, DIM) / 3, torch.randn(7, DIM), ids


def in_sets(tokens, offsets, weights=None, mask=None, mix=textbook.mix):
    bounds = [*offsets.tolist(), len(tokens)]

    def cut(x, start, end):
        return x[start:end] if torch.is_tensor(x) else x

    return torch.stack([mix(*(cut(x, *span) for x in (tokens, weights, mask))) for span in itertools.pairwise(bounds)])


def recurrence(start, kraus, inputs, mask=None):
    """One step after another, on dense matrices."""
    state, found = start, []
    for time, new in enumerate(inputs.unbind(-3)):
        counts = torch.tensor(True) if mask is None else mask[..., time, None, None]
        after = (kraus @ state[..., None, :, :] @ kraus.mH).sum(-3) + torch.where(counts, new, 0)
        found.append(state := torch.where(counts, after, state))
    return torch.stack(found, -3)


def halving(count):
    return torch.linalg.qr(kets(count * DIM, DIM)).Q.unflatten(0, (count, DIM)) * 0.5**0.5


PURE = {
    "kets": Kind(lambda x: x, projector, lambda: (kets(*BATCH, DIM),)),
    "real kets": Kind(lambda x: x, projector, lambda: (torch.randn(*BATCH, DIM),)),
    "product": Kind(F.tensor_product, lambda x, y: projector(textbook.kron(x, y)), lambda: factors(*BATCH)),
    "entangled": Kind(F.entangle, lambda *xs: projector(gated(*xs)), lambda: (*factors(*BATCH), kets(*DIMS))),
}
MIXED = {
    "mixture": Kind(F.mix, textbook.mix, lambda: (kets(*BATCH, 3, DIM), *weighted(*BATCH, 3))),
    "wide mixture": Kind(
        lambda x, mask: F.mix(x, "norm", mask),
        lambda x, mask: textbook.mix(x, "norm", mask),
        lambda: (kets(*BATCH, 8, DIM), weighted(*BATCH, 8)[1]),
    ),
    "mixed products": Kind(
        lambda x, y, mask: F.mix(F.tensor_product(x, y), "norm", mask),
        lambda x, y, mask: textbook.mix(textbook.kron(x, y), "norm", mask),
        lambda: (*factors(*BATCH, 3), weighted(*BATCH, 3)[1]),
    ),
    "mixed entangled": Kind(
        lambda x, y, gate, *rest: F.mix(F.entangle(x, y, gate), *rest),
        lambda x, y, gate, *rest: textbook.mix(gated(x, y, gate), *rest),
        lambda: (*factors(*BATCH, 7), kets(*DIMS), *weighted(*BATCH, 7)),
    ),
    "window": Kind(
        lambda x, mask: F.mix(x, "norm", mask, window=2),
        lambda x, mask: in_windows(x, "norm", mask, 2),
        lambda: (kets(*BATCH, DIM), torch.tensor([[True, True, True], [False, True, False]])),
    ),
    "windows of products": Kind(
        lambda x, y, *rest: F.mix(F.tensor_product(x, y), *rest, window=(1, 2, 5)),
        lambda x, y, *rest: in_windows(textbook.kron(x, y), *rest, (1, 2, 5)),
        lambda: (*factors(2), *weighted(2)),
    ),
    "real mixture": Kind(F.mix, textbook.mix, lambda: (torch.randn(*BATCH, 3, DIM), *weighted(*BATCH, 3))),
    "words": Kind(
        words,
        lambda a, p, ids, *rest: textbook.mix(looked_up(a, p, ids), *rest),
        lambda: (*table_and_ids(*BATCH, 5), *weighted(*BATCH, 5)),
    ),
    "words in windows": Kind(
        lambda *xs: words(*xs, "norm", window=2),
        lambda a, p, ids: in_windows(looked_up(a, p, ids), "norm", ids != 0, 2),
        lambda: table_and_ids(*BATCH),
    ),
    "shared kets": Kind(
        F.mix,
        lambda x, *rest: textbook.mix(x.expand(*BATCH, 8, DIM), *rest),
        lambda: (kets(2, 1, 8, DIM), *weighted(*BATCH, 8)),
    ),
    "evolved": Kind(
        lambda x, u: F.evolve(F.mix(x), u),
        lambda x, u: u @ textbook.mix(x) @ u.mH,
        lambda: (kets(*BATCH, 2, DIM), torch.linalg.qr(kets(DIM, DIM)).Q),
    ),
    "after a channel": Kind(
        lambda rho, kraus: F.apply_channel(ql.DensityMatrix.from_dense(rho), kraus),
        lambda rho, kraus: (kraus @ hermitian_part(rho)[..., None, :, :] @ kraus.mH).sum(-3),
        lambda: (positive(*BATCH, 4), torch.linalg.qr(kets(3 * DIM, 4)).Q.unflatten(0, (3, DIM))),
    ),
    "recurred": Kind(
        lambda x, start, kraus, mask: F.recur(start, kraus, 0.5 * F.mix(x), mask),
        lambda x, start, kraus, mask: recurrence(projector(start), kraus, 0.5 * textbook.mix(x), mask),
        lambda: (kets(*BATCH, 3, DIM), kets(DIM), halving(2), torch.tensor([[True, False, True], [False, True, True]])),
    ),
    "reduced": Kind(
        lambda x: F.partial_trace(F.mix(x), (DIM, 7), 0),
        lambda x: textbook.mix(x).unflatten(-1, (DIM, 7)).unflatten(-3, (DIM, 7)).diagonal(0, -3, -1).sum(-1),
        lambda: (kets(*BATCH, 2, 7 * DIM),),
    ),
    "dense": Kind(ql.DensityMatrix.from_dense, hermitian_part, lambda: (positive(*BATCH, DIM),)),
    "window of dense": Kind(
        lambda rho, *rest: F.mix(ql.DensityMatrix.from_dense(rho), *rest, window=2),
        lambda rho, *rest: in_windows(hermitian_part(rho), *rest, 2, mix_matrices),
        lambda: (2 * positive(*BATCH, DIM), *weighted(*BATCH)),
    ),
    "difference": Kind(
        lambda x, y, factor: factor * F.mix(x) - ql.DensityMatrix.from_state(y) / 4,
        lambda x, y, factor: factor[..., None, None] * textbook.mix(x) - projector(y) / 4,
        lambda: (kets(*BATCH, 2, DIM), kets(3, DIM), torch.rand(2, 1) + 1),
    ),
}
KINDS = PURE | MIXED


def example(kind):
    return KINDS[kind].build(*KINDS[kind].inputs())


def dense(state):
    return ql.DensityMatrix.from_state(state).to_dense()
