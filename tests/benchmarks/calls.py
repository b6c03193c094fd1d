"""Single calls on large, full, random batches, where the kernels take all the time and no word repeats."""

from functools import partial

import torch
from torch import view_as_complex, view_as_real

import qlayers as ql
import qlayers.functional as Q
from tests.benchmarks import onednn, rivals
from tests.benchmarks.jobs import DEVICE, Job, Maker

PACKED_UP_TO = 64  # beyond this dimension, the matrices of all the measurement vectors take gigabytes


def call(inputs, ours, constrain, expert=None, real=None, packed=None):
    """The real and packed formulas are compiled, and on a CPU also with their matrix products in oneDNN."""
    leaves = [x.requires_grad_() for x in inputs]
    eager = {name: partial(f, *leaves) for name, f in dict(expert=expert, packed=packed).items() if f}
    compiled = {name: partial(f, *leaves) for name, f in dict(real=real, packed=packed).items() if f}
    if DEVICE == "cpu" and onednn.AVAILABLE and real is not rivals.superpose_real:
        compiled |= {f"{name} oneDNN": partial(f, mm=onednn.matmul) for name, f in compiled.items()}
    return Job(leaves, partial(ours, *leaves), eager, compiled=compiled, constrain=constrain)


def simplex(*shape):
    return torch.randn(shape).softmax(-1)


def unit_length(pairs):
    return view_as_real(rivals.kets(pairs))


def unit_sum(weights):
    return weights / weights.sum(-1, True)


def states(*shape):
    return unit_length(torch.randn(*shape, 2))


def superpose(B, L, D):
    return call(
        [torch.randn(B, L, D), torch.randn(B, L, D), simplex(B, L)],
        lambda amplitude, phase, weights: view_as_real(Q.superpose(amplitude, phase, weights)),
        None,
        rivals.superpose_expert if DEVICE == "cuda" else None,  # it takes seconds on a CPU
        rivals.superpose_real,
    )


def qpin(B, U, L, D, G):
    def ours(amplitude, phase, words, turns, vectors):
        return Q.measure(Q.mix(Q.superpose(amplitude, phase, words), turns), view_as_complex(vectors))

    return call(
        [*(torch.randn(B, U, L, D) for _ in range(2)), simplex(B, U, L), simplex(B, U), torch.randn(G, D, 2)],
        ours,
        lambda amplitude, phase, words, turns, vectors: (amplitude, phase, words, unit_sum(turns), vectors),
        rivals.qpin_expert,
        rivals.qpin_real,
    )


def density(B, L, D):
    return call(
        [states(B, L, D), simplex(B, L)],
        lambda kets, weights: view_as_real(Q.mix(view_as_complex(kets), weights).to_dense()),
        lambda kets, weights: (unit_length(kets), unit_sum(weights)),
        rivals.density_expert,
        rivals.density_real,
        rivals.density_packed,
    )


def dense(B, D, G):
    return call(
        [rivals.density_expert(states(B, 16, D), simplex(B, 16)), torch.randn(G, D, 2)],
        lambda rho, vectors: Q.measure(ql.DensityMatrix.from_dense(view_as_complex(rho)), view_as_complex(vectors)),
        lambda rho, vectors: (view_as_real((view_as_complex(rho) + view_as_complex(rho).mH) / 2), vectors),
        rivals.dense_expert if DEVICE == "cuda" else None,  # it takes seconds on a CPU
        rivals.dense_real,
        rivals.dense_packed if D <= PACKED_UP_TO else None,
    )


def chain(B, L, D, G):
    def ours(amplitude, phase, weights, vectors):
        return Q.measure(Q.mix(Q.polar(amplitude, phase), weights), view_as_complex(vectors))

    return call(
        [torch.randn(B, L, D), torch.randn(B, L, D), simplex(B, L), torch.randn(G, D, 2)],
        ours,
        lambda amplitude, phase, weights, vectors: (amplitude, phase, unit_sum(weights), vectors),
        rivals.chain_expert,
        rivals.chain_real,
        rivals.chain_packed if D <= PACKED_UP_TO else None,
    )


def pair(B, L, D, G):
    return call(
        [states(B, L, D), states(B, L, D), torch.randn(G, D * D, 2)],
        lambda a, b, v: Q.measure(Q.tensor_product(view_as_complex(a), view_as_complex(b)), view_as_complex(v)),
        lambda a, b, vectors: (unit_length(a), unit_length(b), vectors),
        rivals.pair_expert,
        rivals.pair_real,
    )


CALLS = {
    "chain-small": Maker("calls", chain, dict(B=256, L=64, D=50, G=200)),
    "chain-large": Maker("calls", chain, dict(B=64, L=128, D=768, G=1400)),
    "qpin": Maker("calls", qpin, dict(B=64, U=5, L=32, D=768, G=1400)),
    "pair": Maker("calls", pair, dict(B=128, L=50, D=32, G=256)),
    "superpose": Maker("calls", superpose, dict(B=512, L=128, D=768)),
    "density-thin": Maker("calls", density, dict(B=64, L=5, D=768)),
    "density-wide": Maker("calls", density, dict(B=64, L=128, D=768)),
    "dense-small": Maker("calls", dense, dict(B=4096, D=50, G=200)),
    "dense-large": Maker("calls", dense, dict(B=64, D=768, G=1400)),
}
