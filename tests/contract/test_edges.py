"""Inputs and gradients that are laid out, scaled or masked in the ways that break fused kernels."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import agree, assert_rows_close, evaluate, hermitian, kets, ragged_mask
from tests.contract.test_core import (
    dense_mixture,
    look_up,
    measure_matrix,
    measure_mixture,
    mixture_algebras,
    textbook_mixture,
)

B, L, D, G = 3, 4, 19, 5


def tokens():
    return kets(B, L, D), torch.rand(B, L) + 0.1, ragged_mask(B, L)


def waves():
    return torch.randn(B, L, D), torch.randn(B, L, D), *tokens()[1:]


def tables():
    return torch.randn(7, D), torch.randn(7, D), torch.randint(7, (B, L)), *tokens()[1:]


# One public call for each fused operation: the function, its textbook form and a maker of inputs.
CASES = {
    "polar": (F.polar, textbook.polar, lambda: waves()[:2]),
    "superpose": (F.superpose, textbook.superpose, waves),
    "unit": (F.unit, textbook.unit, lambda: tokens()[:1]),
    "embedding_bag": (
        look_up(ql.ComplexEmbeddingBag),
        lambda a, p, ids, *rest: textbook.superpose(a[ids], p[ids], *rest),
        tables,
    ),
    "mixture_matrix": (dense_mixture, textbook.mix, tokens),
    "measure_kets": (measure_mixture, textbook_mixture, lambda: (*tokens(), kets(G, D))),
    "measure_kets_via_matrix": (measure_mixture, textbook_mixture, lambda: (*tokens(), kets(G, D))),
    "measure_matrix_projectors": (measure_matrix, textbook.measure, lambda: (hermitian(B, D), kets(G, D))),
    "measure_matrix_matvec": (measure_matrix, textbook.measure, lambda: (hermitian(B, D), kets(G, D))),
    "measure_product": (
        lambda x, y, vectors: F.measure(F.tensor_product(x, y), vectors),
        lambda x, y, vectors: textbook.measure_kets(textbook.kron(x, y), vectors),
        lambda: (kets(B, 3), kets(B, 6), kets(G, 18)),
    ),
}
every_operation = pytest.mark.parametrize("algebra", CASES, indirect=True)


def disguised(x):
    """The same values, transposed in memory at an offset, behind a lazy conjugate or sign."""
    if not (x.is_floating_point() or x.is_complex()):
        return x.mT.contiguous().mT
    stored = (x.conj() if x.is_complex() else -x).mT
    stored = torch.cat([stored[..., :1], stored], -1)[..., 1:].mT
    return stored.conj() if x.is_complex() else torch._neg_view(stored)


def lazily_conjugated(x):
    return x.conj().resolve_conj().conj() if x.is_complex() else torch._neg_view(-x) if x.is_floating_point() else x


@every_operation
@pytest.mark.parametrize("layout", [disguised, lazily_conjugated])
def test_layout_changes_nothing(device, algebra, layout):
    function, _, make = CASES[algebra]
    inputs = make()
    expected, upstream = evaluate(function, inputs, device=device)
    kept = upstream.clone()
    found, _ = evaluate(function, [layout(x.to(device)) for x in inputs], layout(upstream.to(device)), device)
    assert torch.equal(upstream, kept)
    for first, second in zip(found, expected, strict=True):
        torch.testing.assert_close(first, second)


@every_operation
def test_gradient_of_a_sum_has_stride_zero(device, algebra):
    function, expected, make = CASES[algebra]
    agree(lambda *xs: function(*xs).sum(-1), lambda *xs: expected(*xs).sum(-1), *make(), device=device)


@every_operation
def test_each_gradient_alone_and_no_gradient(device, algebra):
    function, _, make = CASES[algebra]
    inputs = [x.to(device) for x in make()]
    (output, *gradients), upstream = evaluate(function, inputs, device=device)
    torch.testing.assert_close(function(*inputs).cpu(), output)
    positions = [i for i, x in enumerate(inputs) if x.is_floating_point() or x.is_complex()]
    for position, expected in zip(positions, gradients, strict=True):
        some = [x.detach().requires_grad_(i == position) for i, x in enumerate(inputs)]
        (found,) = torch.autograd.grad(function(*some), some[position], upstream.to(device))
        torch.testing.assert_close(found.cpu(), expected)


@every_operation
def test_results_repeat_bit_for_bit_and_backward_can_run_twice(device, algebra):
    function, _, make = CASES[algebra]
    inputs = [x.to(device).requires_grad_(x.is_floating_point() or x.is_complex()) for x in make()]
    output = function(*inputs)
    assert torch.equal(output, function(*inputs))
    leaves, upstream = [x for x in inputs if x.requires_grad], torch.randn_like(output)
    first, second = (torch.autograd.grad(output, leaves, upstream, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@every_operation
def test_rows_of_very_different_upstream_gradients(device, algebra):
    function, expected, make = CASES[algebra]

    def scaled(inner):
        def call(*xs):
            output = inner(*xs)
            return output * torch.tensor([1e-9, 1e9, 1], device=output.device).view(B, *[1] * (output.ndim - 1))

        return call

    agree(scaled(function), scaled(expected), *make(), device=device)


@pytest.mark.parametrize(
    "algebra", ["superpose", "mixture_matrix", "measure_kets", "measure_kets_via_matrix"], indirect=True
)
@pytest.mark.parametrize("by_norm", [False, True])
def test_nan_under_a_false_mask_reaches_nothing(device, algebra, by_norm):
    function, _, make = CASES[algebra]
    inputs = ["norm" if by_norm and x.shape == (B, L) and x.is_floating_point() else x for x in make()]
    mask = next(x for x in inputs if torch.is_tensor(x) and x.dtype == torch.bool)
    expected, upstream = evaluate(function, inputs, device=device)
    for x in inputs:
        if torch.is_tensor(x) and x is not mask and x.shape[:2] == (B, L):
            x[~mask] = torch.nan
    found, _ = evaluate(function, inputs, upstream, device)
    assert all(map(torch.equal, found, expected))
    assert not found[1][~mask].any()


@every_operation
def test_nan_that_counts_shows_in_its_own_row_alone(device, algebra):
    function, _, make = CASES[algebra]
    state, *rest = make()
    if algebra == "embedding_bag":
        rest[1][:], rest[1][0, 0] = 1, 0
    state.view(-1)[0] = torch.nan
    output = function(*(x.to(device) for x in (state, *rest)))
    assert output[0].isnan().any()
    assert output[1:].isfinite().all()


@pytest.mark.parametrize(
    "algebra",
    ["superpose", "unit", "mixture_matrix", "measure_kets", "measure_kets_via_matrix", "measure_product"],
    indirect=True,
)
def test_length_never_matters(device, algebra):
    function, _, make = CASES[algebra]
    state, *rest = make()
    expected, upstream = evaluate(function, [state, *rest], device=device)
    lengths = 2.0 ** torch.tensor([-100, 100, -70]).view(B, *[1] * (state.ndim - 1))
    found, _ = evaluate(function, [state * lengths, *rest], upstream, device)
    torch.testing.assert_close(found[0], expected[0])
    torch.testing.assert_close(found[1] * lengths, expected[1])


@pytest.mark.parametrize(
    "algebra",
    ["superpose", "unit", "mixture_matrix", "measure_kets", "measure_kets_via_matrix", "measure_product"],
    indirect=True,
)
def test_zero_kets_and_zero_weights(device, algebra):
    function, expected, make = CASES[algebra]
    state, *rest = make()
    state[0, 1] = state[1] = 0
    for x in rest:
        if x.shape == (B, L):
            x[0, 2] = x.dtype == torch.bool  # a weight of zero on a token that counts still has a gradient
        if x.shape[0] == G:
            x[0] = 0
    found = agree(function, expected, state, *rest, device=device)
    assert not found[0][1].any()
    assert not found[1][1].any()


def test_tokens_that_cancel_give_zero(device):
    inputs = torch.ones(2, 3), torch.zeros(2, 3), torch.tensor([1.0, -1.0])
    assert not any(x.any() for x in evaluate(F.superpose, inputs, device=device)[0])


@mixture_algebras
def test_softmax_of_large_norms(device, algebra):
    states = 30 * kets(B, L, D)
    agree(measure_mixture, textbook_mixture, states, "norm", None, kets(G, D), device=device)
    agree(F.superpose, textbook.superpose, states, None, "norm", device=device)


@mixture_algebras
def test_probabilities_are_never_negative(device, algebra):
    basis = torch.linalg.qr(kets(24, 24)).Q.to(device)
    probabilities = F.measure(F.mix(basis[:8].reshape(4, 2, 24)), basis)
    assert (probabilities >= 0).all()
    torch.testing.assert_close(probabilities.sum(-1), torch.ones_like(probabilities[:, 0]))


@pytest.mark.parametrize("algebra", ["polar", "superpose", "embedding_bag"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_inputs_are_read_as_they_are(device, algebra, dtype):
    function, _, make = CASES[algebra]
    amplitude, phase, *rest = make()
    halves = amplitude.to(dtype), phase.to(dtype)
    found, upstream = evaluate(function, [*halves, *rest], device=device)
    expected, _ = evaluate(function, [*(x.float() for x in halves), *rest], upstream, device)
    assert [x.dtype for x in found[:3]] == [torch.complex64, dtype, dtype]
    torch.testing.assert_close(found[0], expected[0])
    for gradient, exact in zip(found[1:3], expected[1:3], strict=True):
        assert_rows_close(gradient, exact.double(), tolerance=2 * torch.finfo(dtype).eps)


@every_operation
def test_autocast_costs_no_more_than_its_own_precision(device, algebra):
    function, expected, make = CASES[algebra]
    agree(torch.autocast(device, torch.bfloat16)(function), expected, *make(), device=device, tolerance=3e-2)


@every_operation
def test_second_derivatives(device, algebra):
    function, expected, make = CASES[algebra]

    def gradient_of(inner):
        def call(*xs):
            return torch.autograd.grad(inner(*xs).real[..., :2].square().sum(), xs[0], create_graph=True)[0]

        return call

    agree(gradient_of(function), gradient_of(expected), *make(), device=device)
