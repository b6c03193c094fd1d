"""Whole jobs with the building blocks. `JOBS` has those of `jobs.py` and `circuits.py` too.

Rivals that loop over time are not compiled, because unrolling them takes minutes.
"""

import torch
import torch.nn.functional as F

import qlayers as ql
import qlayers.functional as Q
from tests.benchmarks import jobs
from tests.benchmarks.circuits import CIRCUITS
from tests.benchmarks.jobs import Job, Maker, abs2, gram, isometry, leaf, unit


def recurrent(B, L, D):
    """QMNN: h = 0.7 U h U† + 0.3 ρ_t from three kets a step, read in a basis at every step."""
    kets, u, basis, start = leaf(B, L, 3, D), isometry(D, D), isometry(D, D), torch.eye(D, dtype=torch.complex64)[0]

    def dense():
        h, v, found = torch.outer(start, start), unit(basis), []
        for news in gram(kets).unbind(1):
            h = 0.7 * ((h @ u.mH).mH @ u.mH) + 0.3 * news
            found.append(((h @ v.mT) * v.mH).sum(-2).real)
        return torch.stack(found, 1)

    def heisenberg():  # evolve the basis backwards, once for the whole batch
        v, k, total, first = unit(basis), unit(kets), 0, []
        for lag in range(L):
            total = total + F.pad(0.1 * 0.7**lag * abs2(k[:, : L - lag] @ v.mH).sum(2), (0, 0, lag, 0))
            v = v @ u.conj()
            first.append(0.7 ** (lag + 1) * abs2(v[:, 0]))
        return total + torch.stack(first)

    return Job(
        [kets, u, basis],
        lambda: Q.measure(Q.recur(start, 0.7**0.5 * u[None], 0.3 * Q.mix(kets)), basis),
        {"dense": dense, "Heisenberg": heisenberg},
        fixed=(start,),
        compiled={},
    )


def markov(B, L, D, K, V):
    """A hidden quantum Markov model: the log-probability of each symbol, given those before it."""
    kraus, ids, start = isometry(V, K, D, D), torch.randint(V, (B, L)), torch.eye(D, dtype=torch.complex64)[0]

    def plain():
        h, table, found = torch.outer(start, start), kraus.transpose(1, 2).contiguous(), []
        for symbol in ids.unbind(1):
            step = table.index_select(0, symbol)
            h = (step.view(B, -1, D) @ h).view(B, D, -1) @ step.view(B, D, -1).mH
            found.append(h.diagonal(0, 1, 2).real.sum(-1))
            h = h * found[-1].reciprocal()[:, None, None]
        return torch.stack(found, 1).log()

    return Job([kraus], lambda: Q.observe(start, kraus, ids)[0], {"plain": plain}, fixed=(start,), compiled={})


def matching(B, L, D):
    """NNQLM: the diagonal of the product of a question's and an answer's matrices, from real word vectors."""
    q, a = leaf(B, L // 2, D, dtype=torch.float32), leaf(B, L, D, dtype=torch.float32)

    def plain():
        x, y = F.normalize(q, dim=-1), F.normalize(a, dim=-1)
        return (x * (x @ y.mT @ y)).sum(1) / (L // 2 * L)

    return Job([q, a], lambda: Q.product(Q.mix(q), Q.mix(a), diagonal=True).real, {"plain": plain})


def word_matrices(B, K, D):
    """A word is B Bᵀ of rank K, scored against six others by tr(ρσ)."""
    x, y = leaf(B, 1, K, D, dtype=torch.float32), leaf(B, 6, K, D, dtype=torch.float32)
    return Job(
        [x, y],
        lambda: Q.overlap(ql.DensityMatrix.from_factors(x), ql.DensityMatrix.from_factors(y)),
        {"plain": lambda: (y.flatten(1, 2) @ x[:, 0].mT).square().view(B, 6, -1).sum(-1)},
    )


def conditional(B, D, L):
    """Measurement classification: condition a mixture of L kets, of input and six labels, on the input."""
    x, joint, labels = leaf(B, D).detach(), leaf(L, D * 6), torch.eye(6)

    def plain():
        p = abs2(torch.einsum("bd,rdc->bcr", x.conj(), unit(joint).view(L, D, 6))).sum(-1)
        return p / p.sum(-1, True)

    return Job(
        [joint],
        lambda: Q.measure(Q.condition(Q.mix(joint), x, (D, 6), 0)[0], labels),
        {"plain": plain},
        fixed=(x, labels),
    )


def attention(B, L, D):
    q, k, values = leaf(B, L, D), leaf(B, L, D), leaf(B, L, D, dtype=torch.float32)
    return Job(
        [q, k, values],
        lambda: Q.attention(q, k, values, scale=8),
        {"plain": lambda: (8 * abs2(unit(q) @ unit(k).mH)).softmax(-1) @ values},
    )


JOBS = jobs.JOBS | {
    "recurrent-short": Maker("blocks", recurrent, dict(B=32, L=20, D=100)),
    "recurrent-long": Maker("blocks", recurrent, dict(B=32, L=100, D=16)),
    "markov": Maker("blocks", markov, dict(B=32, L=64, D=16, K=2, V=27)),
    "matching": Maker("blocks", matching, dict(B=64, L=40, D=300)),
    "word-matrices": Maker("blocks", word_matrices, dict(B=1024, K=5, D=17)),
    "conditional": Maker("blocks", conditional, dict(B=128, D=512, L=64)),
    "attention": Maker("blocks", attention, dict(B=32, L=256, D=32)),
    **CIRCUITS,
}
