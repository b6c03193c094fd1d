"""Every toolbox function on every kind of state against the textbook: outputs and gradients, on every back end."""

import os

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract import textbook
from tests.contract.harness import agree, evaluate, hermitian, kets, ragged_mask
from tests.contract.kinds import (
    BATCH,
    DIM,
    DIMS,
    KINDS,
    PURE,
    dense,
    gated,
    hermitian_part,
    in_windows,
    mix_matrices,
    positive,
    projector,
    weighted,
)


def trace_of_product(rho, sigma):
    return (rho * sigma.mT).sum((-2, -1)).real


def expected_values(rho, observables):
    return trace_of_product(rho[..., None, :, :], observables)


def channel(rho, kraus):
    return (kraus @ rho[..., None, :, :] @ kraus.mH).sum(-3)


def reduced(rho, equation):
    result = torch.einsum(equation, rho.unflatten(-1, DIMS).unflatten(-3, DIMS))
    return result if result.ndim == rho.ndim else result.flatten(-2).flatten(-3, -2)


def evolved(state, unitary):
    return dense(F.evolve(state, torch.linalg.matrix_exp(1j * hermitian_part(unitary))))


def textbook_evolved(rho, unitary):
    return channel(rho, torch.linalg.matrix_exp(1j * hermitian_part(unitary))[..., None, :, :])


def matrix_kron(rho, sigma):
    return (rho[..., :, None, :, None] * sigma[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def conditioned(state, ket, on=0):
    rho, probability = F.condition(state, ket, DIMS, on)
    return rho.to_dense() + probability[..., None, None]


def textbook_conditioned(rho, ket, equation="...ij,...jaib->...ab"):
    left = torch.einsum(equation, projector(ket), rho.unflatten(-1, DIMS).unflatten(-3, DIMS))
    probability = left.diagonal(0, -2, -1).real.sum(-1)[..., None, None]
    return left / torch.where(probability == 0, torch.inf, probability) + probability


def eye_like(matrix, size):
    return torch.eye(size, dtype=matrix.dtype)


held = ql.DensityMatrix.from_state

# The call on a state, its textbook form on dense matrices, and a maker of the other inputs.
FUNCTIONS = {
    "to_dense": (dense, lambda rho: rho, tuple),
    "measure": (F.measure, textbook.measure, lambda: (kets(4, DIM),)),
    "measure products": (
        lambda state, a, b: F.measure(state, F.tensor_product(a, b)),
        lambda rho, a, b: textbook.measure(rho, textbook.kron(a, b)),
        lambda: (kets(4, 2), kets(4, 3)),
    ),
    "expectation": (F.expectation, expected_values, lambda: (hermitian(2, DIM),)),
    "evolve": (evolved, textbook_evolved, lambda: (hermitian(DIM) / 4,)),
    "channel": (lambda *xs: dense(F.apply_channel(*xs)), channel, lambda: (kets(2, 5, DIM),)),
    "partial_trace": (
        lambda state: dense(F.partial_trace(state, DIMS, [1])),
        lambda rho: reduced(rho, "...iaib->...ab"),
        tuple,
    ),
    "overlap": (
        lambda state, x: F.overlap(state, F.mix(x)),
        lambda rho, x: trace_of_product(rho, textbook.mix(x)),
        lambda: (kets(3, 2, DIM),),
    ),
    "purity": (lambda state: F.purity(held(state)), lambda rho: trace_of_product(rho, rho), tuple),
    "arithmetic": (
        lambda state, factor, x: (held(state) * factor + 0.5 * held(x)).to_dense(),
        lambda rho, factor, x: rho * factor[..., None, None] + 0.5 * projector(x),
        lambda: (torch.randn(BATCH), kets(DIM)),
    ),
}
# Other ways through the same fused operations, which Triton's slow interpreter need not repeat.
VARIANTS = {
    "trace": (
        lambda state, factor: (factor * held(state)).trace(),
        lambda rho, factor: factor * rho.diagonal(0, -2, -1).real.sum(-1),
        lambda: (torch.randn(BATCH),),
    ),
    "measure other products": (
        lambda state, a, b: F.measure(state[0, :1], F.tensor_product(a, b)),
        lambda rho, a, b: textbook.measure(rho[0, :1], textbook.kron(a, b)),
        lambda: (kets(1, 3), kets(4, 2)),
    ),
    "many observables": (F.expectation, expected_values, lambda: (hermitian(70, DIM),)),
    "observables of one ket": (
        lambda state, x: F.expectation(state, 3 * held(x)),
        lambda rho, x: expected_values(rho, 3 * projector(x)),
        lambda: (kets(4, DIM),),
    ),
    "observables of many kets": (
        lambda state, x: F.expectation(state, F.mix(x)),
        lambda rho, x: expected_values(rho, textbook.mix(x)),
        lambda: (kets(4, 3, DIM),),
    ),
    "a unitary for each": (evolved, textbook_evolved, lambda: (hermitian(2, 1, DIM) / 4,)),
    "a channel for each": (lambda *xs: dense(F.apply_channel(*xs)), channel, lambda: (kets(3, 2, 7, DIM),)),
    "keep the first": (
        lambda state: dense(F.partial_trace(state, DIMS, 0)),
        lambda rho: reduced(rho, "...aibi->...ab"),
        tuple,
    ),
    "swap": (
        lambda state: dense(F.partial_trace(state, DIMS, [-1, 0])),
        lambda rho: reduced(rho, "...abcd->...badc"),
        tuple,
    ),
    "overlap with dense": (
        lambda state, sigma: F.overlap(ql.DensityMatrix.from_dense(sigma), state),
        trace_of_product,
        lambda: (positive(4, 1, 1, DIM),),
    ),
    "overlap with products": (
        lambda state, x, y: F.overlap(state, F.tensor_product(x, y)),
        lambda rho, x, y: trace_of_product(rho, projector(textbook.kron(x, y))),
        lambda: (kets(2), kets(3, 3)),
    ),
    "mix": (
        lambda state, *rest: F.mix(held(state), *rest).to_dense(),
        mix_matrices,
        lambda: weighted(*BATCH),
    ),
    "mix in windows": (
        lambda state, *rest: F.mix(held(state), *rest, window=(3, 2)).to_dense(),
        lambda rho, *rest: in_windows(rho, *rest, (3, 2), mix_matrices),
        lambda: weighted(*BATCH),
    ),
    "tensor_product": (
        lambda state, x: dense(F.tensor_product(state, F.mix(x))),
        lambda rho, x: matrix_kron(rho, textbook.mix(x)),
        lambda: (kets(3, 2, 2),),
    ),
    "stack": (
        lambda state, x: dense(F.stack([state, F.mix(x), state], -2)),
        lambda rho, x: torch.stack([rho, textbook.mix(x).expand_as(rho), rho], -4),
        lambda: (kets(2, DIM),),
    ),
    "index": (lambda state: dense(state[[1, 0], 1:]), lambda rho: rho[[1, 0], 1:], tuple),
    "reshape": (
        lambda state: dense(state.reshape(3, 2, DIM) if torch.is_tensor(state) else state.reshape(3, -1)),
        lambda rho: rho.reshape(3, 2, DIM, DIM),
        tuple,
    ),
    "cat": (
        lambda state, x: dense(F.cat([state, F.mix(x), state[:, :1]], -1)),
        lambda rho, x: torch.cat([rho, textbook.mix(x), rho[:, :1]], 1),
        lambda: (kets(2, 4, 2, DIM),),
    ),
    "sum and mean": (
        lambda state, v: F.measure(held(state).sum(0)[None] + held(state).mean(-1)[:, None], v),
        lambda rho, v: textbook.measure(rho.sum(0)[None] + rho.mean(1)[:, None], v),
        lambda: (kets(4, DIM),),
    ),
    "materialize": (lambda state: held(state).materialize().to_dense(), lambda rho: rho, tuple),
    "the standard basis": (F.measure, lambda rho: rho.diagonal(0, -2, -1).real, tuple),
    "log": (
        lambda state, x, v: F.measure(held(state) + 9 * held(x), v, log=True),
        lambda rho, x, v: textbook.measure(rho + 9 * projector(x), v).log(),
        lambda: (kets(DIM) + 3, kets(4, DIM) + 3),
    ),
    "unbind": (lambda state: dense(state.unbind(1)[1]), lambda rho: rho[:, 1], tuple),
    "product": (
        lambda state, x: F.product(state, F.mix(x)) + 2 * F.product(F.mix(x), state),
        lambda rho, x: rho @ textbook.mix(x) + 2 * textbook.mix(x) @ rho,
        lambda: (kets(3, 2, DIM),),
    ),
    "diagonal of a product": (
        lambda state, x: F.product(state, F.mix(x), diagonal=True),
        lambda rho, x: (rho @ textbook.mix(x)).diagonal(0, -2, -1),
        lambda: (kets(3, 2, DIM),),
    ),
    "condition": (conditioned, textbook_conditioned, lambda: (kets(3, 2),)),
    "a channel on a subsystem": (
        lambda state, kraus: dense(F.apply_channel(state, kraus, dims=DIMS, on=0)),
        lambda rho, kraus: channel(rho, matrix_kron(kraus, eye_like(kraus, 3))),
        lambda: (kets(2, 2, 2),),
    ),
}


def composed(kind, function):
    """The function on a state of the kind, its textbook form, and inputs for both."""
    build, written_out, make = KINDS[kind]
    call, expected, make_others = (FUNCTIONS | VARIANTS)[function]
    inputs = make()
    count = len(inputs)
    return (
        lambda *xs: call(build(*xs[:count]), *xs[count:]),
        lambda *xs: expected(written_out(*xs[:count]), *xs[count:]),
        *inputs,
        *make_others(),
    )


def on_each_back_end(functions):
    """Every kind with every function. Triton's slow interpreter takes a seventh, unless QLAYERS_ALL_PAIRS is set."""
    whole = torch.cuda.is_available() or "QLAYERS_ALL_PAIRS" in os.environ
    return [
        (backend, kind, function)
        for backend in ("reference", "native", "triton")
        for row, kind in enumerate(KINDS)
        for column, function in enumerate(functions)
        if backend != "triton" or whole or (row + column) % 7 == 0
    ]


@pytest.mark.parametrize(("backend", "kind", "function"), on_each_back_end(FUNCTIONS), indirect=["backend"])
def test_function(device, kind, function):
    agree(*composed(kind, function), device=device)


@pytest.mark.parametrize("function", VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
def test_variant(kind, function):
    agree(*composed(kind, function))


@pytest.mark.parametrize(("backend", "kind"), [case[:2] for case in on_each_back_end([None])], indirect=["backend"])
def test_lindblad_step(device, kind):
    """Its formula is checked against QuTiP. Here every kind of state must match the dense one in double precision."""
    build, written_out, make = KINDS[kind]

    def expected(hamiltonian, jumps, *inputs):
        with ql.use_backend("reference"):
            return dense(F.lindblad_step(ql.DensityMatrix.from_dense(written_out(*inputs)), hamiltonian, jumps, 0.3))

    def function(hamiltonian, jumps, *inputs):
        return dense(F.lindblad_step(build(*inputs), hamiltonian, jumps, 0.3))

    agree(function, expected, hermitian(DIM), kets(1, DIM, DIM) / 2, *make(), device=device)


@pytest.mark.parametrize("kind", ["product", "entangled"])
def test_composite_states_are_kets(device, kind):
    build, _, make = PURE[kind]
    ket = textbook.kron if kind == "product" else gated
    agree(lambda *xs: F.unit(build(*xs)), lambda *xs: textbook.unit(ket(*xs)), *make(), device=device)
    agree(
        lambda mask, *xs: F.superpose(build(*xs), None, "norm", mask),
        lambda mask, *xs: textbook.superpose(ket(*xs), None, "norm", mask),
        ragged_mask(*BATCH),
        *make(),
        device=device,
    )


@pytest.mark.parametrize(
    ("state_dims", "vector_dims"),
    [((2, 3, 4), (2, 3, 4)), ((2, 3, 4), (6, 4)), ((6, 4), (2, 3, 2, 2)), ((24,), (4, 6))],
)
def test_products_cut_in_different_places(state_dims, vector_dims):
    count = len(state_dims)
    agree(
        lambda *xs: F.measure(F.tensor_product(*xs[:count]), F.tensor_product(*xs[count:])),
        lambda *xs: textbook.measure_kets(textbook.kron(*xs[:count]), textbook.kron(*xs[count:])),
        *[kets(3, dim) for dim in state_dims],
        *[kets(5, dim) for dim in vector_dims],
    )


@pytest.mark.parametrize(("tokens", "operators"), [(1, 3), (9, 1), (9, 5)])  # with one operator, no band matrix
@pytest.mark.parametrize("window", [1, 4, (2, 10**9)])
def test_windows_of_any_length(tokens, operators, window):
    agree(
        lambda x, weights, mask, vectors: F.measure(F.mix(x, weights, mask, window), vectors),
        lambda x, weights, mask, vectors: textbook.measure(in_windows(x, weights, mask, window), vectors),
        kets(3, tokens, 2),
        torch.rand(3, tokens) + 0.1,
        ragged_mask(3, tokens),
        kets(operators, 2),
    )
    states, mask = kets(3, tokens, 2), ragged_mask(3, tokens)
    torch.testing.assert_close(F.mix(states, None, mask, window).to_dense(), in_windows(states, None, mask, window))


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
@pytest.mark.parametrize("window", [None, 2, (1, 20)])
@pytest.mark.parametrize("operators", [0, 2])
def test_sizes_of_zero(shape, window, operators):
    states, dim = kets(*shape).requires_grad_(), shape[-1]
    for tokens in (states, F.tensor_product(states, kets(1)), F.entangle(states, kets(1), kets(dim, 1))):
        rho = F.mix(tokens, "norm", torch.ones(shape[:-1], dtype=torch.bool), window)
        results = [
            (F.measure(rho, F.tensor_product(kets(operators, dim), kets(1))), [operators]),
            (F.expectation(rho, hermitian(operators, dim)), [operators]),
            (F.apply_channel(rho, kets(operators, 3, dim)).to_dense(), [3, 3]),
            (F.purity(rho + rho), []),
        ]
        for result, own_axes in results:
            assert result.shape == (*rho.batch_shape, *own_axes)
            assert not result.any()
        assert not torch.autograd.grad(sum(result.real.sum() for result, _ in results), states)[0].any()


def test_softmax_is_taken_inside_each_window():
    """One softmax over the sequence would round the short tokens' weights to zero."""
    states = torch.eye(3) * torch.tensor([[500.0], [1.0], [1.0]])
    found = F.measure(F.mix(states, "norm", window=2), torch.eye(3))
    torch.testing.assert_close(found, torch.tensor([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]]))


def test_masked_softmax_and_max():
    mask = ragged_mask(4, 5)

    def row_by_row(function, empty):
        return lambda x, mask: torch.stack(
            [function(r, m) if m.any() else empty(r) for r, m in zip(x, mask, strict=True)]
        )

    softmax = row_by_row(lambda row, m: torch.zeros_like(row).masked_scatter(m, row[m].softmax(0)), torch.zeros_like)
    maximum = row_by_row(lambda row, m: row[m].amax(0), lambda row: torch.zeros_like(row[0]))
    for function, expected, shape in ((F.masked_softmax, softmax, (4, 5)), (F.masked_max, maximum, (4, 5, 3))):
        values = torch.randn(shape) - 5
        agree(function, expected, values, torch.ones_like(mask))
        torch.testing.assert_close(function(values), function(values, torch.ones(5, dtype=torch.int64)))
        values[~mask] = torch.nan
        agree(function, expected, values, mask)
    assert torch.equal(F.masked_max(torch.ones(2, 0, 3)), torch.zeros(2, 3))


@pytest.mark.parametrize("normalize", [False, True])
def test_interfere(normalize):
    def expected(p, q, theta, alpha, beta):
        fused = (alpha**2 * p + beta**2 * q + 2 * alpha * beta * (p * q).sqrt() * theta.cos()) / (alpha**2 + beta**2)
        return fused / fused.sum(-1, keepdim=True) if normalize else fused

    inputs = torch.rand(4, 3), torch.rand(3), torch.randn(3), torch.randn(4, 1), torch.tensor(0.7)
    agree(lambda *xs: F.interfere(*xs, normalize), expected, *inputs)


@pytest.mark.parametrize("function", [*FUNCTIONS, "mix", "stack", "tensor_product"])
@pytest.mark.parametrize("kind", ["mixture", "mixed products", "mixed entangled", "window", "window of dense"])
def test_nan_under_a_false_mask_reaches_nothing(kind, function):
    call, _, *inputs = composed(kind, function)
    mask = next(x for x in inputs if x.dtype == torch.bool)
    expected, upstream = evaluate(call, inputs)
    for x in inputs[: len(KINDS[kind].inputs())]:
        if x is not mask and x.shape[: mask.ndim] == mask.shape:
            x[~mask] = torch.nan
        elif x.shape[: mask.ndim] == (*mask.shape[:-1], 1):  # a shared factor
            x[~mask.any(-1)] = torch.nan
    assert inputs[0].isnan().any()
    assert all(map(torch.equal, evaluate(call, inputs, upstream)[0], expected))


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("kind", ["kets", "product", "entangled", "mixed entangled", "windows of products"])
def test_length_never_matters(kind, function):
    call, _, first, *rest = composed(kind, function)
    if kind in ("kets", "product") and function == "evolve":  # a ket keeps its length, which must fit the dtype
        torch.testing.assert_close(call(first * 2.0**-100, *rest), call(first, *rest))
        return
    count = sum(x.is_complex() for x in KINDS[kind].inputs()) - 1
    for length in (2.0**-100, 2.0**100):
        scaled = [x * length for x in (first, *rest[:count])]
        torch.testing.assert_close(call(*scaled, *rest[count:]), call(first, *rest))


@pytest.mark.parametrize("batch", [1, 5, 7])
def test_kets_measured_by_products_of_many_factors(device, batch):
    def written_out(x, a, b, c, d):
        return textbook.measure_kets(x, textbook.kron(textbook.kron(a, b), textbook.kron(c, d)))

    factors = [kets(4, size) for size in (3, 2, 3, 2)]
    agree(lambda x, *xs: F.measure(x, F.tensor_product(*xs)), written_out, kets(batch, 36), *factors, device=device)


def test_a_product_of_long_mixtures_turns_dense(device):
    def product(x, y):
        rho = F.tensor_product(F.mix(x), F.mix(y))
        assert rho.num_kets is None
        return rho.to_dense()

    inputs = kets(2, 9, 2), kets(8, 3)
    agree(product, lambda x, y: matrix_kron(textbook.mix(x), textbook.mix(y)), *inputs, device=device)
