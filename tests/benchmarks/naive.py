"""The functions that the examples call, as their papers write them in torch: every matrix and projector is stored."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import torch
from torch.nn.functional import normalize, pad

import qlayers as ql
import qlayers.functional as F
from tests.benchmarks.jobs import outer


@dataclass
class Matrices:
    rho: torch.Tensor

    def to_dense(self):
        return self.rho

    def __rmul__(self, factor):
        return Matrices(factor * self.rho)


def unit(x):
    return normalize(x, dim=-1)


def polar(amplitude, phase):
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())


def token_weights(kets, weights, mask):
    norms = torch.linalg.vector_norm(kets, dim=-1)
    weights = norms.exp() if isinstance(weights, str) else 1.0 if weights is None else weights
    return weights * (norms > 0 if mask is None else mask)


def superpose(amplitude, phase=None, weights=None, mask=None):
    kets = amplitude if phase is None else polar(amplitude, phase)
    return unit((token_weights(kets, weights, mask).unsqueeze(-1) * unit(kets)).sum(-2))


def mixture(kets, weights):
    weights = normalize(weights, p=1, dim=-1)
    return (weights[..., None, None] * outer(unit(kets))).sum(-3)


def mix(kets, weights=None, mask=None, window=None):
    weights = token_weights(kets, weights, mask)
    if window is None:
        return Matrices(mixture(kets, weights))
    each = [
        mixture(pad(kets, (0, 0, 0, n - 1)).unfold(-2, n, 1).mT, pad(weights, (0, n - 1)).unfold(-1, n, 1))
        for n in window
    ]
    return Matrices(torch.stack(each, -3))


def tensor_product(first, *others):
    for other in others:
        first = (first.unsqueeze(-1) * other.unsqueeze(-2)).flatten(-2)
    return first


def evolve(state, unitary):
    return Matrices(unitary @ state.rho.to(unitary.dtype) @ unitary.mH)


def recur(start, kraus, inputs):
    h, found = outer(unit(start)).to(kraus.dtype), []
    for news in inputs.rho.unbind(-3):
        h = sum(each @ h @ each.mH for each in kraus) + news
        found.append(h)
    return Matrices(torch.stack(found, -3))


def measure(state, vectors):
    return (state.rho.flatten(-2) @ outer(unit(vectors)).flatten(-2).mH).real


def interfere(p, q, theta, alpha, beta):
    return normalize(alpha**2 * p + beta**2 * q + 2 * alpha * beta * (p * q).sqrt() * theta.cos(), p=1, dim=-1)


def read(layer, state):
    return measure(state, layer.vectors) * (layer.dim if layer.scaled else 1)


@contextlib.contextmanager
def swapped_in():
    """Runs a model's own code on these formulas. Masked pooling and the making of unitaries stay as they are."""
    formulas = {f.__name__: f for f in (polar, superpose, mix, tensor_product, evolve, recur, measure, interfere)}
    with (
        mock.patch.multiple(F, **formulas),
        mock.patch.object(ql.Measurement, "forward", read),
    ):
        yield
