"""Each kind of workload: its inputs, its call through the public API of qlayers, and its rivals."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import view_as_complex, view_as_real

import qlayers as ql
from qlayers import functional as Q
from tests.benchmarks import onednn, rivals


@dataclass(frozen=True)
class Rival:
    build: Callable  # given a stand-in for torch.compile, returns the function to time
    formula: Callable | None = None  # its eager form, for estimates
    compiled: bool = False


@dataclass(frozen=True)
class Workload:
    inputs: Callable[[], list[torch.Tensor]]
    ours: Callable
    exact: Callable  # run in float64 to judge everyone
    rivals: dict[str, Rival]
    # Maps inputs to themselves through the normalisations that qlayers differentiates and the rivals skip.
    constrain: Callable = lambda *inputs: inputs
    # The inputs without a batch axis: "none", "vectors" (the last one) or "tables".
    shared: str = "vectors"

    @functools.cached_property
    def shapes(self):
        with torch.device("meta"):
            return tuple(x.shape for x in self.inputs())


def eager(formula):
    return Rival(lambda compile_: formula, formula)


def compiled(formula, **options):
    return Rival(lambda compile_: functools.partial(compile_(formula), **options), formula, compiled=True)


def field(naive, expert=None, real=None, packed=None):
    """The rivals that these formulas give."""
    found = {"naive": eager(naive)}
    if expert:
        found["expert"] = eager(expert)
    if packed:
        found["packed"] = eager(packed)
    for name, formula in (("real", real), ("packed", packed)):
        if formula:
            found[f"{name} compiled"] = compiled(formula)
            found[f"{name} oneDNN"] = compiled(formula, mm=onednn.matmul)
    return found


def simplex(*shape):
    return torch.randn(shape).softmax(-1)


def unit_length(pairs):
    return view_as_real(rivals.kets(pairs))


def unit_sum(weights):
    return weights / weights.sum(-1, True)


def hermitian(pairs):
    matrix = view_as_complex(pairs)
    return view_as_real((matrix + matrix.mH) / 2)


def states(*shape):
    return unit_length(torch.randn(*shape, 2))


def superpose(B, L, D):
    return Workload(
        lambda: [torch.randn(B, L, D), torch.randn(B, L, D), simplex(B, L)],
        lambda amplitude, phase, weights: view_as_real(Q.superpose(amplitude, phase, weights)),
        rivals.superpose_naive,
        {"naive": eager(rivals.superpose_naive), "real compiled": compiled(rivals.superpose_real)},
        shared="none",
    )


def qpin(B, U, L, D, G):
    def ours(amplitude, phase, words, turns, vectors):
        return Q.measure(Q.mix(Q.superpose(amplitude, phase, words), turns), view_as_complex(vectors))

    return Workload(
        lambda: [*(torch.randn(B, U, L, D) for _ in range(2)), simplex(B, U, L), simplex(B, U), torch.randn(G, D, 2)],
        ours,
        rivals.qpin_expert,
        field(rivals.qpin_naive, rivals.qpin_expert, rivals.qpin_real),
        lambda amplitude, phase, words, turns, vectors: (amplitude, phase, words, unit_sum(turns), vectors),
    )


def density(B, L, D):
    return Workload(
        lambda: [states(B, L, D), simplex(B, L)],
        lambda kets, weights: view_as_real(Q.mix(view_as_complex(kets), weights).to_dense()),
        rivals.density_expert,
        field(rivals.density_naive, rivals.density_expert, rivals.density_real, rivals.density_packed),
        lambda kets, weights: (unit_length(kets), unit_sum(weights)),
        shared="none",
    )


def dense(B, D, G):
    return Workload(
        lambda: [rivals.density_expert(states(B, 16, D), simplex(B, 16)), torch.randn(G, D, 2)],
        lambda rho, vectors: Q.measure(ql.DensityMatrix.from_dense(view_as_complex(rho)), view_as_complex(vectors)),
        rivals.dense_expert,
        field(rivals.dense_naive, rivals.dense_expert, rivals.dense_real, rivals.dense_packed),
        lambda rho, vectors: (hermitian(rho), vectors),
    )


def chain(B, L, D, G):
    def ours(amplitude, phase, weights, vectors):
        return Q.measure(Q.mix(Q.polar(amplitude, phase), weights), view_as_complex(vectors))

    return Workload(
        lambda: [torch.randn(B, L, D), torch.randn(B, L, D), simplex(B, L), torch.randn(G, D, 2)],
        ours,
        rivals.chain_expert,
        field(rivals.chain_naive, rivals.chain_expert, rivals.chain_real, rivals.chain_packed),
        lambda amplitude, phase, weights, vectors: (amplitude, phase, unit_sum(weights), vectors),
    )


def pair(B, L, D, G):
    def ours(a, b, vectors):
        return Q.measure(Q.tensor_product(view_as_complex(a), view_as_complex(b)), view_as_complex(vectors))

    return Workload(
        lambda: [states(B, L, D), states(B, L, D), torch.randn(G, D * D, 2)],
        ours,
        rivals.pair_naive,
        field(rivals.pair_naive, real=rivals.pair_real),
        lambda a, b, vectors: (unit_length(a), unit_length(b), vectors),
    )


def entropy(B, D):
    return Workload(
        lambda: [states(B, D * D).view(B, D, D, 2)],
        lambda kets: Q.entanglement_entropy(view_as_complex(kets).flatten(-2), (D, D)),
        rivals.entropy_svdvals,
        {"eigvalsh": Rival(lambda _: rivals.entropy_eigvalsh), "svdvals": Rival(lambda _: rivals.entropy_svdvals)},
        lambda kets: (unit_length(kets.flatten(1, 2)).view_as(kets),),
        shared="none",
    )


def word_ids(B, L, V):
    """Ids by Zipf's law, as in text. Zero is left for padding."""
    return 1 + torch.multinomial(1 / torch.arange(1.0, V), B * L, replacement=True).view(B, L)


def bag(B, L, D, V, sparse=False):
    layer = ql.ComplexEmbeddingBag(V, D, sparse=sparse, device="meta")

    def ours(ids, weights, amplitude, phase):
        layer.amplitude, layer.phase = amplitude, phase
        return view_as_real(layer(ids, weights))

    def distinct(compile_):
        return functools.partial(rivals.bag_distinct, transform=compile_(rivals.unit_table, True), sparse=sparse)

    def gather(compile_):
        return functools.partial(rivals.bag_gather, superpose=compile_(rivals.superpose_real), sparse=sparse)

    def table(compile_):
        return functools.partial(rivals.bag_table, transform=compile_(rivals.unit_table))

    forms = {"bag of distinct rows": distinct, "gather, then compiled": gather}
    if not sparse:  # these two give dense gradients only
        forms |= {"bag of the whole table": table, "gather compiled": lambda compile_: compile_(rivals.bag_gather)}
    return Workload(
        lambda: [word_ids(B, L, V), simplex(B, L), *(torch.nn.Parameter(torch.randn(V, D)) for _ in range(2))],
        ours,
        functools.partial(rivals.bag_distinct, transform=rivals.unit_table, sparse=False),
        {name: Rival(build, compiled=True) for name, build in forms.items()},
        shared="tables",
    )
