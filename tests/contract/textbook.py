"""The formulas as a paper writes them, with every outer product stored. They share no code with qlayers."""

import torch


def unit(x):
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.where(norm == 0, 0, x / torch.where(norm == 0, 1, norm))


def polar(amplitude, phase):
    return amplitude * torch.exp(1j * phase)


def complex_(x):
    return x + 0j


def outer(kets):
    return kets[..., :, None] * kets.conj()[..., None, :]


def kron(*kets):
    joint = kets[0]
    for ket in kets[1:]:
        joint = (joint[..., :, None] * ket[..., None, :]).flatten(-2)
    return joint


def _weighted(kets, weights, mask):
    if mask is not None:
        kets = torch.where(mask.bool()[..., None], kets, 0)
    norms = torch.linalg.vector_norm(kets, dim=-1)
    if isinstance(weights, str):
        weights = torch.where(norms == 0, -1e30, norms).softmax(-1)
    return complex_(unit(kets)), torch.where(norms == 0, 0, torch.ones_like(norms) if weights is None else weights)


def superpose(amplitude, phase=None, weights=None, mask=None):
    kets, weights = _weighted(amplitude if phase is None else polar(amplitude, phase), weights, mask)
    return unit((weights[..., None] * kets).sum(-2))


def mix(states, weights=None, mask=None):
    kets, weights = _weighted(states, weights, mask)
    total = weights.sum(-1, keepdim=True)
    weights = torch.where(total == 0, 0, weights / torch.where(total == 0, 1, total))
    return (weights[..., None, None] * outer(kets)).sum(-3)


def measure(rho, vectors):
    vectors = complex_(unit(vectors))
    return torch.einsum("gi,...ij,gj->...g", vectors.conj(), complex_(rho), vectors).real


def measure_kets(kets, vectors):
    return measure(outer(unit(kets)), vectors)
