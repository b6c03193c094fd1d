"""The core functions against the textbook, on every back end, at odd shapes."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import agree, hermitian, kets, ragged_mask

TOKENS = [(5, 7), (3, 1, 1), (2, 3, 5, 17), (3, 37, 70), (2, 2, 147), (0, 3, 4), (3, 0, 4), (2, 3, 0)]
MEASURED = [((5, 7), 3), ((3, 1, 1), 1), ((2, 3, 5, 17), 35), ((3, 37, 70), 67), ((0, 3, 4), 2), ((3, 0, 4), 2)]
MEASURED += [((2, 3, 0), 2), ((2, 3, 4), 0)]
mixture_algebras = pytest.mark.parametrize("algebra", ["measure_kets", "measure_kets_via_matrix"], indirect=True)
matrix_algebras = pytest.mark.parametrize(
    "algebra", ["measure_matrix_projectors", "measure_matrix_matvec"], indirect=True
)
weightings = pytest.mark.parametrize("weighting", ["equal", "masked", "norm"])


def weights_and_mask(weighting, shape):
    tokens = shape[:-1]
    if weighting == "equal":
        return None, None
    return "norm" if weighting == "norm" else torch.rand(tokens) + 0.05, ragged_mask(*tokens)


def measure_mixture(states, weights, mask, vectors):
    return F.measure(F.mix(states, weights, mask), vectors)


def textbook_mixture(states, weights, mask, vectors):
    return textbook.measure(textbook.mix(states, weights, mask), vectors)


def measure_matrix(rho, vectors):
    return F.measure(ql.DensityMatrix.from_dense(rho), vectors)


def dense_mixture(states, weights=None, mask=None):
    return F.mix(states, weights, mask).to_dense()


@pytest.mark.parametrize("shape", [(7,), (3, 1), (2, 3, 70), (0, 4), (3, 0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_unit(device, shape, dtype):
    agree(F.unit, textbook.unit, torch.randn(shape, dtype=dtype), device=device)


@pytest.mark.parametrize("shape", TOKENS)
def test_polar(device, shape):
    amplitude = torch.randn(shape) * (torch.rand(shape) < 0.8)
    agree(F.polar, textbook.polar, amplitude, 3 * torch.randn(shape), device=device)


@pytest.mark.parametrize("phase_shape", [(), (5,), (3, 1), (2, 3, 1)])
def test_phase_broadcasts(device, phase_shape):
    inputs = torch.randn(2, 3, 5), torch.randn(phase_shape)
    agree(F.polar, textbook.polar, *inputs, device=device)
    agree(F.superpose, textbook.superpose, *inputs, device=device)


@pytest.mark.parametrize("scale", [1e2, 1e4, 1e6, 1e12, 1e30])
def test_large_phases(device, scale):
    inputs = torch.randn(2, 3, 40), scale * torch.randn(2, 3, 40)
    agree(F.polar, textbook.polar, *inputs, device=device)
    agree(F.superpose, textbook.superpose, *inputs, device=device)


@weightings
@pytest.mark.parametrize("shape", TOKENS)
def test_superpose(device, shape, weighting):
    inputs = torch.randn(shape), 3 * torch.randn(shape), *weights_and_mask(weighting, shape)
    agree(F.superpose, textbook.superpose, *inputs, device=device)


@weightings
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_superpose_kets(device, dtype, weighting):
    shape = 3, 5, 37
    inputs = torch.randn(shape, dtype=dtype), None, *weights_and_mask(weighting, shape)
    agree(F.superpose, textbook.superpose, *inputs, device=device)


@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (2, 1, 5), (2, 3, 1)])
def test_weights_of_either_sign_and_integer_masks_broadcast(device, shape):
    inputs = torch.randn(2, 3, 5, 6), torch.randn(2, 3, 5, 6), torch.randn(shape), 2 * ragged_mask(*shape).long()
    agree(F.superpose, textbook.superpose, *inputs, device=device)


def look_up(layer_type, **options):
    def function(amplitude, phase, *arguments):
        layer = layer_type(*amplitude.shape, **options, device="meta")
        return torch.func.functional_call(layer, {"amplitude": amplitude, "phase": phase}, arguments)

    return function


@pytest.mark.parametrize("shape", [(9,), (2, 3, 6, 19), (3, 40, 70), (0, 3, 4), (3, 0, 4)])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_embedding(device, shape, padding_idx):
    def expected(amplitude, phase, ids):
        return textbook.polar(amplitude[ids], phase[ids]) * (ids != (padding_idx or -1))[..., None]

    inputs = torch.randn(11, shape[-1]), torch.randn(11, shape[-1]), torch.randint(1, 10, shape[:-1])
    agree(look_up(ql.ComplexEmbedding, padding_idx=padding_idx), expected, *inputs, device=device)


@weightings
@pytest.mark.parametrize("shape", TOKENS)
def test_embedding_bag(device, shape, weighting):
    def expected(amplitude, phase, ids, weights, mask):
        return textbook.superpose(amplitude[ids] * (ids != 2)[..., None], phase[ids], weights, mask)

    tables = torch.randn(11, shape[-1]), torch.randn(11, shape[-1])
    inputs = *tables, torch.randint(1, 10, shape[:-1]), *weights_and_mask(weighting, shape)
    agree(look_up(ql.ComplexEmbeddingBag, padding_idx=2), expected, *inputs, device=device)


@weightings
@pytest.mark.parametrize("shape", TOKENS)
def test_density(device, shape, weighting):
    agree(dense_mixture, textbook.mix, kets(*shape), *weights_and_mask(weighting, shape), device=device)


@mixture_algebras
@weightings
@pytest.mark.parametrize(("shape", "operators"), MEASURED)
def test_measure_mixture(device, algebra, shape, operators, weighting):
    inputs = kets(*shape), *weights_and_mask(weighting, shape), kets(operators, shape[-1])
    agree(measure_mixture, textbook_mixture, *inputs, device=device)


@mixture_algebras
def test_unscaled_mixture_takes_weights_of_either_sign(device, algebra):
    def function(states, weights, vectors):
        return F.measure(sum(weights[:, r] * F.mix(states[:, r : r + 1]) for r in range(5)), vectors)

    def expected(states, weights, vectors):
        return (weights[..., None] * textbook.measure_kets(states, vectors)).sum(-2)

    agree(function, expected, kets(3, 5, 9), torch.randn(3, 5), kets(6, 9), device=device)


@pytest.mark.parametrize("shape", [(7,), (150, 19), (2, 3, 70)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_measure_kets(device, shape, dtype):
    inputs = torch.randn(shape, dtype=dtype), torch.randn(21, shape[-1], dtype=dtype)
    agree(F.measure, textbook.measure_kets, *inputs, device=device)


@matrix_algebras
@pytest.mark.parametrize(
    ("shape", "operators"),
    [((7,), 3), ((3, 1), 1), ((2, 3, 17), 35), ((3, 70), 67), ((0, 4), 2), ((2, 0), 2), ((2, 3), 0)],
)
def test_measure_matrix(device, algebra, shape, operators):
    inputs = hermitian(*shape), kets(operators, shape[-1])
    gradient = agree(measure_matrix, textbook.measure, *inputs, device=device)[1]
    torch.testing.assert_close(gradient, gradient.mH)


@pytest.mark.parametrize(
    ("batch", "dims", "operators"),
    [((), (2, 3), 4), ((2, 35), (5, 19), 21), ((3,), (32, 16), 5), ((3,), (1, 1), 1), ((4,), (2, 3, 4), 7),
     ((0,), (2, 3), 2), ((2,), (2, 0), 2), ((2,), (2, 3), 0)],
)  # fmt: skip
def test_measure_product(device, batch, dims, operators):
    factors = [kets(*batch, dim) for dim in dims]
    agree(
        lambda vectors, *xs: F.measure(F.tensor_product(*xs), vectors),
        lambda vectors, *xs: textbook.measure_kets(textbook.kron(*xs), vectors),
        kets(operators, torch.Size(dims).numel()),
        *factors,
        device=device,
    )
