"""The rivals of the single calls in `calls.py`.

expert   factored algebra in eager torch with complex tensors
real     factored algebra on real tensors, for torch.compile, which leaves complex ones to eager torch
packed   a Hermitian matrix held as one real matrix, Re + Im

Kets arrive with unit length and weights sum to one, so the rivals skip the norms and the trace that qlayers divides by.
Complex inputs and outputs are real pairs. `mm` is the real matrix product to use.
"""

import torch
import torch.nn.functional as F

from tests.benchmarks.jobs import abs2


def unit(z):
    return z / torch.linalg.vector_norm(z, dim=-1, keepdim=True)


def unit_pair(re, im):
    scale = (re * re + im * im).sum(-1, keepdim=True).rsqrt()
    return re * scale, im * scale


def polar(amplitude, phase):
    return torch.complex(*polar_pair(amplitude, phase))


def polar_pair(amplitude, phase):
    amplitude = F.normalize(amplitude, dim=-1)
    return amplitude * phase.cos(), amplitude * phase.sin()


def born(re, im, vectors, mm):
    """|<v|psi>|^2 for every state and vector, as one real matrix product."""
    vr, vi = unit_pair(vectors[..., 0], vectors[..., 1])
    block = torch.cat([torch.cat([vr, vi], 1), torch.cat([-vi, vr], 1)])
    x, y = mm(torch.cat([re, im], -1), block.T).chunk(2, -1)
    return x * x + y * y


def kets(vectors):
    return unit(torch.view_as_complex(vectors))


def pack(re, im, weights, mm):
    """Re rho + Im rho for rho = sum_l w_l psi_l psi_l^H, as one real matrix product."""
    w = weights.unsqueeze(-1)
    return mm(torch.cat([w * (re + im), w * (im - re)], -2).mT, torch.cat([re, im], -2))


def measure_packed(packed, vectors, mm):
    """tr(rho P) is the plain dot product of the two packed matrices."""
    vr, vi = unit_pair(vectors[..., 0], vectors[..., 1])
    projectors = torch.stack([vr + vi, vi - vr], -1) @ torch.stack([vr, vi], -2)
    return mm(packed.flatten(-2), projectors.flatten(-2).T)


def superpose_expert(amplitude, phase, weights):
    return torch.view_as_real(unit((weights.unsqueeze(-1) * polar(amplitude, phase)).sum(-2)))


def superpose_real(amplitude, phase, weights):
    re, im = polar_pair(amplitude, phase)
    w = weights.unsqueeze(-1)
    return torch.stack(unit_pair((w * re).sum(-2), (w * im).sum(-2)), -1)


def density_expert(states, weights):
    psi = torch.view_as_complex(states)
    return torch.view_as_real((weights.unsqueeze(-1) * psi).mT @ psi.conj())


def density_real(states, weights, mm=torch.matmul):
    re, im = states.unbind(-1)
    w = weights.unsqueeze(-1)
    left = torch.cat([w * re, w * im], -2).mT
    right = torch.cat([torch.stack([re, -im], -1), torch.stack([im, re], -1)], -3).flatten(-2)
    return mm(left, right).unflatten(-1, (-1, 2))


def density_packed(states, weights, mm=torch.matmul):
    packed = pack(*states.unbind(-1), weights, mm)
    return torch.stack([packed + packed.mT, packed - packed.mT], -1) / 2


def dense_expert(rho, vectors):
    v = kets(vectors).T
    return ((torch.view_as_complex(rho) @ v) * v.conj()).real.sum(-2)


def dense_real(rho, vectors, mm=torch.matmul):
    """For Hermitian rho, S = Re rho + Im rho holds it all: half the arithmetic of dense_expert."""
    vr, vi = (part.T for part in unit_pair(vectors[..., 0], vectors[..., 1]))
    x, y = mm(rho[..., 0] + rho[..., 1], torch.cat([vr, vi], 1)).chunk(2, -1)
    return (x * (vr + vi) + y * (vi - vr)).sum(-2)


def dense_packed(rho, vectors, mm=torch.matmul):
    return measure_packed(rho[..., 0] + rho[..., 1], vectors, mm)


def chain_expert(amplitude, phase, weights, vectors):
    return (weights.unsqueeze(-1) * abs2(polar(amplitude, phase) @ kets(vectors).mH)).sum(-2)


def chain_real(amplitude, phase, weights, vectors, mm=torch.matmul):
    return (weights.unsqueeze(-1) * born(*polar_pair(amplitude, phase), vectors, mm)).sum(-2)


def chain_packed(amplitude, phase, weights, vectors, mm=torch.matmul):
    return measure_packed(pack(*polar_pair(amplitude, phase), weights, mm), vectors, mm)


def qpin_expert(amplitude, phase, words, turns, vectors):
    psi = torch.view_as_complex(superpose_expert(amplitude, phase, words))
    return (turns.unsqueeze(-1) * abs2(psi @ kets(vectors).mH)).sum(-2)


def qpin_real(amplitude, phase, words, turns, vectors, mm=torch.matmul):
    re, im = superpose_real(amplitude, phase, words).unbind(-1)
    return (turns.unsqueeze(-1) * born(re, im, vectors, mm)).sum(-2)


def pair_expert(a, b, vectors):
    joint = torch.view_as_complex(a).unsqueeze(-1) * torch.view_as_complex(b).unsqueeze(-2)
    return abs2(joint.flatten(-2) @ kets(vectors).mH)


def pair_real(a, b, vectors, mm=torch.matmul):
    (ar, ai), (br, bi) = a.unsqueeze(-2).unbind(-1), b.unsqueeze(-3).unbind(-1)
    return born((ar * br - ai * bi).flatten(-2), (ar * bi + ai * br).flatten(-2), vectors, mm)
