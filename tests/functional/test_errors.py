"""Bad input raises, and the message names the argument and the cure."""

import re

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets

B, L, D = 2, 3, 4
x, real, vectors, identity = kets(B, L, D), torch.randn(B, L, D), kets(5, D), torch.eye(D)
rho, pair = F.mix(x), F.tensor_product(kets(B, L, 2), kets(B, L, 2))
p, ones = torch.rand(B, L), torch.ones(B, L)
double, meta = x.to(torch.complex128), x.to("meta")

MISTAKES = [
    # Shapes
    (lambda: F.unit(torch.tensor(1.0)), ValueError, "x must have the shape [..., D]"),
    (lambda: F.polar(real, p), ValueError, "phase.unsqueeze(-1)"),
    (lambda: F.superpose(real[0, 0]), ValueError, "[..., L, D]"),
    (lambda: F.mix(x[0, 0]), ValueError, "states must have the shape [..., L, D]"),
    (lambda: F.mix(pair[0, 0]), ValueError, "states must have the shape [..., L, D]"),
    (lambda: F.mix(rho[0]), ValueError, "[..., L, D, D]"),
    (lambda: F.measure(x, vectors.T), ValueError, "vectors must have the shape [G, 4]"),
    (lambda: F.measure(x, vectors[0]), ValueError, "add the missing axis"),
    (lambda: F.measure(rho, torch.view_as_real(vectors)), ValueError, "view_as_complex"),
    (lambda: F.measure(pair, kets(5, 5)), ValueError, "vectors must have the shape [G, 4]"),
    (lambda: F.measure(x, pair), ValueError, "vectors must have the shape [G, D]"),
    (lambda: F.tensor_product(), ValueError, "at least one"),
    (lambda: F.tensor_product(x, kets(B, D)), ValueError, "batch axes of kets must broadcast"),
    (lambda: F.tensor_product(rho, kets(L, D)), ValueError, "batch axes of kets must broadcast"),
    (lambda: F.entangle(x, kets(3), kets(3, D)), ValueError, "gate must have the shape [4, 3]"),
    (lambda: F.entangle(x, kets(B, D), identity), ValueError, "batch axes of x and y"),
    (lambda: F.expectation(rho, identity), ValueError, "add the missing axis"),
    (lambda: F.expectation(rho, kets(2, D, 3)), ValueError, "observables must have the shape [G, 4, 4]"),
    (lambda: F.evolve(rho, kets(3, D)), ValueError, "unitary must have the shape [..., D, D] with D = 4"),
    (lambda: F.evolve(x, kets(5, D, D)), ValueError, "batch axes of state and unitary"),
    (lambda: F.apply_channel(rho, identity), ValueError, "kraus must have the shape [..., K, D_out, D]"),
    (lambda: F.apply_channel(rho, kets(2, D, 3)), ValueError, "D = 4"),
    (lambda: F.lindblad_step(rho, kets(B, D, D), identity[None], 1), ValueError, "no batch axes"),
    (lambda: F.lindblad_step(rho, identity, kets(1, 3, D), 1), ValueError, "jumps must have the shape [J, D, D]"),
    (lambda: F.overlap(rho, kets(3)), ValueError, "a has the dimension 4 but b has 3"),
    (lambda: F.overlap(rho, kets(3, D)), ValueError, "batch axes of a and b"),
    (lambda: F.interfere(p, p.T, 0.0), ValueError, "must broadcast"),
    (lambda: F.masked_max(p[0]), ValueError, "[..., L, G]"),
    (lambda: F.stack([rho, kets(3)]), ValueError, "states[1] has 3"),
    (lambda: F.stack([rho, rho], 2), IndexError, "-2 to 1"),
    (lambda: F.stack([]), ValueError, "at least one"),
    (lambda: ql.DensityMatrix.from_dense(x), ValueError, "for kets use mix"),
    (lambda: ql.DensityMatrix(x), TypeError, "cannot tell matrices from kets"),
    # Types, precision and devices
    (lambda: ql.DensityMatrix(identity / D), TypeError, "cannot tell matrices from kets"),
    (lambda: F.measure(ql.ProductState((x, double)), kets(5, D * D)), TypeError, "a factor is torch.complex128"),
    (lambda: F.measure(ql.ProductState((x, meta)), kets(5, D * D)), ValueError, "a factor is on meta"),
    (lambda: F.mix([x]), TypeError, "states must be a tensor, got list"),
    (lambda: F.mix(torch.ones(B, L, dtype=torch.int64)), TypeError, "ComplexEmbedding"),
    (lambda: F.mix(identity.to_sparse()), TypeError, "dense tensor"),
    (lambda: F.polar(x, real), TypeError, "amplitude must be real"),
    (lambda: F.superpose(real, real.double()), TypeError, "double precision"),
    (lambda: F.superpose(rho), TypeError, "amplitude must be a pure state"),
    (lambda: F.unit(rho), TypeError, "x must be a pure state"),
    (lambda: F.entangle(rho, x, identity), TypeError, "x must be a pure state"),
    (lambda: F.measure(x, rho), TypeError, "vectors must be a pure state"),
    (lambda: F.measure(x.numpy(), vectors), TypeError, "state must be a tensor"),
    (lambda: F.measure(double, vectors), TypeError, "double precision"),
    (lambda: F.measure(double, pair[0]), TypeError, "double precision"),
    (lambda: F.tensor_product(x, double), TypeError, "kets[1] is torch.complex128"),
    (lambda: F.entangle(x, x, identity.double()), TypeError, "gate is torch.float64"),
    (lambda: F.expectation(double, identity[None]), TypeError, "double precision"),
    (lambda: F.evolve(double, identity), TypeError, "double precision"),
    (lambda: F.overlap(x, double), TypeError, "double precision"),
    (lambda: F.masked_softmax(x), TypeError, "scores must be real"),
    (lambda: F.interfere(p, p, x), TypeError, "theta must be real"),
    (lambda: F.polar(real, meta.real), ValueError, "phase is on meta"),
    (lambda: F.measure(meta, vectors), ValueError, "vectors is on cpu but state is on meta"),
    (lambda: F.mix(meta, p), ValueError, "weights is on cpu"),
    (lambda: F.tensor_product(x, meta), ValueError, "one device"),
    (lambda: F.apply_channel(meta, identity[None]), ValueError, "kraus is on cpu"),
    (lambda: F.overlap(x, meta), ValueError, "one device"),
    # Values
    (lambda: F.mix(x, p.log()), ValueError, "weights.softmax(-1)"),
    (lambda: F.mix(x, p.log(), window=2), ValueError, "must not be negative"),
    (lambda: F.mix(rho, "norm"), ValueError, "pass a tensor"),
    (lambda: F.mix(x, window=0), ValueError, "at least one token"),
    (lambda: F.mix(x, window=()), ValueError, "at least one token"),
    (lambda: F.mix(x, window=2.0), TypeError, "window must be an int"),
    (lambda: F.purity(rho.to_dense()), TypeError, "DensityMatrix.from_dense"),
    (lambda: F.partial_trace(rho, (2, 3), [0]), ValueError, "multiply to 4"),
    (lambda: F.partial_trace(rho, (-2, -2), [0]), ValueError, "must be positive"),
    (lambda: F.partial_trace(rho, 2, [0]), TypeError, "dims must be a sequence of ints"),
    (lambda: F.partial_trace(rho, (2, 2), [2]), ValueError, "0 to 1"),
    (lambda: F.partial_trace(rho, (2, 2), [1, -1]), ValueError, "at most once"),
    (lambda: F.lindblad_step(rho, identity, identity[None], -1.0), ValueError, "backwards"),
    (lambda: F.lindblad_step(rho, identity, identity[None], torch.nan), ValueError, "finite"),
    (lambda: F.lindblad_step(rho, identity, identity[None], p), TypeError, "step_size must be a number"),
    (lambda: F.interfere(p.log(), p, 0.0), ValueError, "logits.softmax(-1)"),
    # Arithmetic
    (lambda: rho + identity, TypeError, "DensityMatrix.from_dense"),
    (lambda: identity + rho, TypeError, "DensityMatrix.from_dense"),
    (lambda: rho - pair, TypeError, "DensityMatrix.from_state"),
    (lambda: rho + 1, TypeError, "got int"),
    (lambda: rho + F.mix(kets(B, L, 3)), ValueError, "one space"),
    (lambda: rho + F.mix(double), TypeError, "double precision"),
    (lambda: torch.ones(B, 1, 1) * rho, ValueError, "no axes for the matrix itself"),
    (lambda: torch.ones(B) * F.mix(x[:, :B], window=2), ValueError, "batch axes [2, 2]"),
    (lambda: rho * torch.ones(L), ValueError, "must broadcast"),
    (lambda: 1j * rho, TypeError, "real number or tensor"),
    (lambda: x[:, 0, 0] * rho, TypeError, "real number or tensor"),
    (lambda: rho * rho, TypeError, "got DensityMatrix"),
    (lambda: torch.ones(B) / rho, TypeError, "unsupported operand"),
    # Layers
    (lambda: ql.ComplexEmbedding(4, 2, padding_idx=1.5), TypeError, "padding_idx must be an int"),
    (lambda: ql.Measurement(4.0, 2), TypeError, "dim must be an int"),
    (lambda: ql.Measurement((), 2), ValueError, "dim is empty"),
    (lambda: ql.Measurement(4, -1), ValueError, "num_operators must be at least zero"),
    (lambda: ql.Measurement(4, 5, orthonormal=True), ValueError, "POVM"),
    (lambda: ql.Measurement(4, 5, dtype=torch.complex64), TypeError, "real pairs"),
    (lambda: ql.Measurement(3, 5)(rho), ValueError, "dimension 4"),
    (lambda: ql.Measurement.from_vectors(x), ValueError, "[G, D]"),
    (lambda: ql.Measurement.from_vectors(x[0], orthonormal=True), ValueError, "orthogonal"),
    (lambda: ql.Measurement.from_vectors(pair[0], orthonormal=True), ValueError, "to_dense"),
    (lambda: ql.Mixture(window=0), ValueError, "at least one token"),
    (lambda: ql.Unitary.from_matrix(2 * identity), ValueError, "U†U = I"),
    (lambda: ql.Unitary.from_matrix(vectors), ValueError, "[D, D]"),
    (lambda: ql.Channel(4, 1, 3), ValueError, "raise num_kraus"),
    (lambda: ql.Channel.from_kraus(identity.expand(2, D, D)), ValueError, "Σ K†K = I"),
    (lambda: ql.Lindblad(4, 1, step_size=-0.1), ValueError, "step_size"),
    (lambda: ql.POVM(4, 3, rank=1), ValueError, "sum to the identity"),
]


@pytest.mark.parametrize(("call", "error", "words"), MISTAKES, ids=[words for *_, words in MISTAKES])
def test_mistake(call, error, words):
    with pytest.raises(error, match=re.escape(words)):
        call()


TAKE_WEIGHTS = {
    "superpose": lambda tokens, *rest: F.superpose(tokens, None, *rest),
    "mix": F.mix,
    "windows": ql.Mixture(2),
    "products": lambda tokens, *rest: F.mix(F.tensor_product(tokens, tokens), *rest),
    "matrices": lambda tokens, *rest: F.mix(ql.DensityMatrix.from_state(tokens), *rest),
}
TAKE_MASKS = {name: lambda tokens, mask, call=call: call(tokens, None, mask) for name, call in TAKE_WEIGHTS.items()}
TAKE_MASKS["masked_max"] = lambda tokens, mask: F.masked_max(tokens.real, mask)
TAKE_MASKS["masked_softmax"] = lambda tokens, mask: F.masked_softmax(tokens.real[..., 0], mask)
# Each would broadcast, and give plausible wrong numbers.
MISPLACED = [((1, L), (1, L, 1), "squeeze"), ((B, B, L), (B, L), "add axes of one"), ((B, L), (B, 2), "each token")]


@pytest.mark.parametrize("name", TAKE_WEIGHTS)
def test_bad_weights(name):
    for tokens, shape, cure in MISPLACED:
        with pytest.raises(ValueError, match=f"weights must have the shape.*{cure}"):
            TAKE_WEIGHTS[name](kets(*tokens, D), torch.ones(shape))
    with pytest.raises(TypeError, match="weights must be real"):
        TAKE_WEIGHTS[name](x, ones + 0j)
    with pytest.raises(ValueError, match="None or 'norm'"):
        TAKE_WEIGHTS[name](x, "softmax")


@pytest.mark.parametrize("name", TAKE_MASKS)
def test_bad_masks(name):
    for tokens, shape, cure in MISPLACED:
        with pytest.raises(ValueError, match=f"mask must have the shape.*{cure}"):
            TAKE_MASKS[name](kets(*tokens, D), torch.ones(shape, dtype=torch.bool))
    with pytest.raises(TypeError, match="mask == 0 for an additive one"):
        TAKE_MASKS[name](x, torch.tensor([0, 0, -torch.inf]))


def test_a_negative_weight_under_a_false_mask_is_no_mistake():
    found = F.mix(x, torch.tensor([1.0, 1.0, -1.0]), torch.tensor([1, 1, 0]))
    torch.testing.assert_close(found.to_dense(), F.mix(x[:, :2]).to_dense())
