"""Entropies and distances against QuTiP, textbook values and plain formulas, on every kind of state."""

import math

import pytest
import qutip
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.states.arguments import as_density
from tests.contract import kinds
from tests.contract.harness import agree, evaluate, kets

dense = ql.DensityMatrix.from_dense
BELL = torch.tensor([1.0, 0, 0, 1])

# Each makes a batch of two states of dimension six.
KINDS = {
    "ket": lambda: kets(2, 6),
    "product": lambda: F.tensor_product(kets(2, 2), kets(3)),
    "entangled": lambda: F.entangle(kets(2, 2), kets(2, 3), kets(2, 3)),
    "few kets": lambda: F.mix(kets(2, 3, 6), torch.rand(2, 3), torch.tensor([[1, 1, 1], [1, 0, 1]])),
    "many kets": lambda: F.mix(kets(2, 9, 6), "norm"),
    "products": lambda: F.mix(F.tensor_product(kets(2, 1, 2), kets(2, 2, 3))),
    "windows": lambda: F.mix(kets(2, 6), window=2),
    "dense": lambda: dense(F.mix(kets(2, 9, 6)).to_dense()),
    "dense of rank two": lambda: dense(F.mix(kets(2, 2, 6)).to_dense()),
}


def qobjs(state):
    """In double precision, with the noise of a single-precision matrix taken out of its spectrum."""
    with ql.use_backend("reference"):
        values, vectors = torch.linalg.eigh(as_density("state", state).to(torch.float64).to_dense())
    matrices = (vectors * torch.where(values < 1e-6, 0, values).unsqueeze(-2)) @ vectors.mH
    return [qutip.Qobj(matrix.numpy()) for matrix in matrices]


def assert_close(found, expected, atol=1e-6):
    torch.testing.assert_close(found, torch.as_tensor(expected, dtype=found.dtype), rtol=0, atol=atol)


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_entropy_agrees_with_qutip(solver, kind):
    state = KINDS[kind]()
    assert_close(F.entropy(state), [qutip.entropy_vn(rho) for rho in qobjs(state)], 2e-6)


@pytest.mark.filterwarnings("ignore:Matrix is singular")
@pytest.mark.parametrize("kind", KINDS)
def test_distances_agree_with_qutip(solver, kind):
    a = KINDS[kind]()
    for make in KINDS.values():
        b = make()
        pairs = list(zip(qobjs(a), qobjs(b), strict=True))
        assert F.fidelity(a, b).dtype == F.trace_distance(a, b).dtype == torch.float32
        assert_close(F.fidelity(a, b), [qutip.fidelity(*pair) ** 2 for pair in pairs])
        assert_close(F.trace_distance(a, b), [qutip.tracedist(*pair) for pair in pairs])
    assert_close(F.fidelity(a, a), [1, 1])
    assert_close(F.trace_distance(a, a), [0, 0], 0)


@pytest.mark.parametrize("dims", [(2, 3), (3, 2), (1, 6)])
@pytest.mark.parametrize("kind", ["ket", "product", "entangled"])
def test_entanglement_agrees_with_qutip(solver, kind, dims):
    state = KINDS[kind]()
    halves = [qutip.Qobj(rho.full(), dims=[list(dims)] * 2).ptrace(0) for rho in qobjs(state)]
    assert_close(F.entanglement_entropy(state, dims), [qutip.entropy_vn(half) for half in halves])


def test_textbook_values(solver):
    ghz, w = torch.eye(8)[[0, 7]].sum(0), torch.eye(8)[[1, 2, 4]].sum(0)
    assert_close(F.entanglement_entropy(BELL, (2, 2)), math.log(2))
    assert_close(F.entanglement_entropy(F.entangle(torch.ones(5), torch.ones(5), torch.eye(5))), math.log(5))
    assert_close(F.entanglement_entropy(torch.stack([ghz, w]), (2, 4)), [math.log(2), math.log(3) - math.log(4) / 3])
    werner = 0.5 * F.mix(BELL[None]) + 0.5 * F.mix(torch.eye(4))
    assert_close(F.entropy(werner), -5 / 8 * math.log(5 / 8) - 3 / 8 * math.log(1 / 8))
    assert_close(F.fidelity(BELL, werner), 5 / 8)
    assert_close(F.trace_distance(BELL, werner), 3 / 8)


def test_the_trace_is_not_rescaled(solver):
    for rho in (F.mix(torch.eye(3)[:2]), F.mix(torch.eye(2).repeat(2, 1)), dense(torch.eye(2) / 2)):
        assert_close(F.entropy(0.5 * rho), 0.5 * math.log(4))
        assert_close(F.fidelity(0.5 * rho, rho), 0.5)
        assert_close(F.trace_distance(0.5 * rho, rho), 0.25)


def test_rounding_gives_a_pure_state_no_entropy_and_no_rank(solver):
    psi, other = kets(50, 1, 8), F.mix(kets(50, 20, 8))
    for copies in (3, 30):
        assert F.entropy(F.mix(psi.expand(-1, copies, -1), torch.rand(copies))).abs().max() < 1e-11
    expected = F.fidelity(psi[:, 0], other)
    for second in (other, dense(other.to_dense())):
        assert_close(F.fidelity(dense(F.mix(psi).to_dense()), second), expected)
        assert_close(F.fidelity(second, dense(F.mix(psi).to_dense())), expected)


def test_a_small_eigenvalue_that_the_entries_fix_is_kept(solver):
    found = F.fidelity(dense(torch.diag(torch.tensor([1, 1e-8]))), dense(torch.eye(2) / 2))
    assert_close(found, (1 + 1e-4) ** 2 / 2, 1e-7)


def plain_density(x, weights):
    x = x / x.norm(dim=-1, keepdim=True)
    return ((weights / weights.sum(-1, True)).unsqueeze(-1) * x).mT @ x.conj()


def plain_entropy(values):
    return -(values * values.log()).sum(-1)


@pytest.mark.parametrize("dims", [(10, 10), (3, 50), (50, 3), (32, 32), (33, 34), (35, 33)])
def test_entanglement_and_its_gradient(solver, dims):
    def textbook(x):
        return plain_entropy(torch.linalg.svdvals((x / x.norm(dim=-1, keepdim=True)).unflatten(-1, dims)) ** 2)

    agree(lambda x: F.entanglement_entropy(x, dims), textbook, kets(3, math.prod(dims)))


@pytest.mark.parametrize(("tokens", "dim"), [(3, 40), (12, 5), (35, 40)])
def test_mixtures_and_their_gradients(solver, tokens, dim):
    def spectrum(x, w):
        return torch.linalg.eigvalsh(plain_density(x, w))[..., -min(tokens, dim) :]

    def plain_fidelity(x, w, y, v):
        a, b = (z / z.norm(dim=-1, keepdim=True) * (u / u.sum(-1, True)).sqrt()[..., None] for z, u in ((x, w), (y, v)))
        return torch.linalg.svdvals(a @ b.mH).sum(-1) ** 2

    def plain_distance(x, w, y, v):
        return torch.linalg.eigvalsh(plain_density(x, w) - plain_density(y, v)).abs().sum(-1) / 2

    inputs = kets(2, tokens, dim), torch.rand(2, tokens) + 0.1, kets(1, tokens + 1, dim), torch.rand(1, tokens + 1)
    agree(lambda x, w: F.entropy(F.mix(x, w)), lambda x, w: plain_entropy(spectrum(x, w)), *inputs[:2])
    agree(lambda x, w, y, v: F.fidelity(F.mix(x, w), F.mix(y, v)), plain_fidelity, *inputs)
    agree(lambda x, w, y, v: F.trace_distance(F.mix(x, w), F.mix(y, v)), plain_distance, *inputs)


DEGENERATE = {
    "pure": lambda: torch.eye(4)[:1].repeat(4, 1),
    "pure in another basis": lambda: kets(1, 4).repeat(4, 1),
    "maximally mixed": lambda: torch.eye(4),
    "two equal eigenvalues": lambda: torch.eye(4)[[0, 0, 1, 1]],
    "zero": lambda: torch.zeros(4, 4),
}


@pytest.mark.parametrize("case", DEGENERATE)
def test_two_derivatives_are_finite_at_degenerate_states(solver, case):
    x, weights = DEGENERATE[case]().to(torch.complex64).requires_grad_(), torch.tensor([1.0, 1, 1, 1, 0])
    padded = torch.cat([x, x[:1]]), weights.requires_grad_()
    states = F.mix(x[:1]), F.mix(x[:2]), F.mix(*padded), dense(F.mix(x).to_dense())
    results = [F.entanglement_entropy(x.flatten(), (4, 4)), *map(F.entropy, states)]
    for other in (*states, torch.eye(4)[3], F.mix(kets(2, 4)), dense(torch.eye(4) / 4)):
        results += [function(state, other) for state in states for function in (F.fidelity, F.trace_distance)]
    total = sum(results)
    plain = torch.autograd.grad(total, (x, weights), retain_graph=True)
    first = torch.autograd.grad(total, (x, weights), create_graph=True)
    second = torch.autograd.grad((first[0] * kets(4, 4)).real.sum(), (x, weights))
    assert all(tensor.isfinite().all() for tensor in (total, *plain, *first, *second))
    assert plain[0].abs().max() < 1e3  # the inverse of a root of noise would be finite too


def test_equal_states_and_extremes_have_no_gradient(solver):
    x, bell = kets(3, 20).requires_grad_(), BELL.clone().requires_grad_()
    (F.trace_distance(F.mix(x), F.mix(x.detach())) + F.fidelity(F.mix(x), F.mix(x.detach()))).backward()
    F.entanglement_entropy(bell, (2, 2)).backward()
    assert max(x.grad.abs().max(), bell.grad.abs().max()) < 1e-6


def test_nan_stays_in_its_row_and_under_its_mask(solver):
    x = kets(3, 3, 8)
    x[0, 1, 2] = x[1, 2, 0] = torch.nan
    rho, other = F.mix(x.requires_grad_(), mask=torch.tensor([1, 1, 0])), F.mix(kets(2, 8))
    for state in (rho, dense(rho.to_dense())):
        for found in (F.entropy(state), F.fidelity(state, other), F.trace_distance(state, other)):
            assert found.isnan().tolist() == [True, False, False]
            assert torch.autograd.grad(found[1:].sum(), x, retain_graph=True)[0][1:].isfinite().all()
    assert F.entanglement_entropy(x.flatten(1), (3, 8)).isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(("dtype", "scale"), [(torch.complex64, 1e37), (torch.complex128, 1e300)])
def test_the_length_of_a_ket_never_matters(solver, dtype, scale):
    x = kets(12).to(dtype)
    scaled = torch.stack([x, x * scale, x / scale, x / scale / 1e12]).requires_grad_()
    found = F.entanglement_entropy(scaled, (3, 4))
    assert_close(found.detach(), found.detach()[[0, 0, 0, 0]] * torch.tensor([1, 1, 1, 0]))
    found.sum().backward()
    torch.testing.assert_close(scaled.grad[2] / scale, scaled.grad[0])
    assert not scaled.grad[3].any()


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4), (3, 2, 0)])
def test_nothing_to_mix_gives_zero(solver, shape):
    rho = F.mix(kets(*shape))
    for state in (rho, dense(rho.to_dense())):
        for found in (F.entropy(state), F.fidelity(state, rho), F.fidelity(state, state), F.trace_distance(state, rho)):
            assert_close(found, torch.zeros(shape[0]), 0)


def test_large_products_stay_factored():
    x, y = torch.eye(3, 100_000), kets(100_000)  # one joint ket would take 80 GB
    rho, sigma = F.mix(F.tensor_product(x[:2], y)), F.mix(F.tensor_product(x[1:], y))
    assert_close(F.entanglement_entropy(F.tensor_product(x, y)), [0, 0, 0], 0)
    assert_close(F.entropy(rho), math.log(2))
    assert_close(F.fidelity(rho, sigma), 0.25)
    assert_close(F.trace_distance(rho, sigma), 0.5)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.entropy(torch.eye(2) / 2), TypeError, "from_dense"),
        (lambda: F.entropy(F.mix(kets(2, 8)) - 0.1 * F.mix(kets(1, 8))), ValueError, "negative weight"),
        (lambda: F.entanglement_entropy(BELL), ValueError, "two subsystems"),
        (lambda: F.entanglement_entropy(kets(8), (2, 2, 2)), ValueError, "two subsystems"),
        (lambda: F.entanglement_entropy(kets(2, 2), (2, 2)), ValueError, "multiply to 2"),
        (lambda: F.entanglement_entropy(BELL, (-2, -2)), ValueError, "positive"),
        (lambda: F.entanglement_entropy(F.mix(kets(2, 4)), (2, 2)), TypeError, "pure state"),
        (lambda: F.fidelity(kets(2), kets(3)), ValueError, "dimension"),
        (lambda: F.trace_distance(kets(2, 4), kets(3, 4)), ValueError, "broadcast"),
    ],
)
def test_mistakes_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", [kind for kind in kinds.KINDS if kind != "difference"])
def test_the_gradient_of_every_kind_of_state(solver, kind):
    """The textbook differentiates the eigenvalues of ρ, less those that are zero."""
    build, textbook, inputs = kinds.KINDS[kind]
    other = F.mix(kets(9, kinds.DIM))

    def found(*inputs):
        rho = ql.DensityMatrix.from_state(build(*inputs))
        return torch.stack([F.entropy(rho), F.fidelity(rho, other), F.trace_distance(rho, other)], -1)

    def expected(*inputs):
        rho = textbook(*inputs).cdouble()
        values, root = torch.linalg.eigvalsh(rho), torch.linalg.cholesky(sigma)
        products = torch.linalg.eigvalsh(root.mH @ rho @ root)
        fidelity = (products.clamp_min(1e-12).sqrt() * (products > 1e-12)).sum(-1) ** 2
        distance = torch.linalg.eigvalsh(rho - sigma).abs().sum(-1) / 2
        return torch.stack([plain_entropy(torch.where(values > 1e-12, values, 1)), fidelity, distance], -1)

    with ql.use_backend("reference"):
        sigma = other.to(torch.float64).to_dense()
    given = inputs()
    results, upstream = evaluate(found, given)
    doubles = [
        x.to(torch.promote_types(x.dtype, torch.float64)) if x.is_floating_point() or x.is_complex() else x
        for x in given
    ]
    torch.testing.assert_close(
        results, evaluate(expected, doubles, upstream)[0], check_dtype=False, rtol=1e-5, atol=1e-5
    )


@pytest.mark.parametrize("apart", [3, 0.3, 0.03, 0.003])
@pytest.mark.parametrize(("ours", "theirs"), [(2, 40), (3, None), (12, 12)])
def test_distances_keep_their_digits_for_states_both_near_and_far(ours, theirs, apart):
    """Far states are read in single precision, which near ones must not be."""
    x = kets(7, ours, 8)
    y = x.repeat(1, 20, 1)[:, : theirs or 30] + apart * kets(7, theirs or 30, 8)
    rho, sigma = F.mix(x), F.mix(y) if theirs else 0.99 * F.mix(y) + dense(torch.eye(8) / 800)
    with ql.use_backend("reference"):
        a, b = [state.to(torch.float64).to_dense() for state in (rho, sigma)]
    (p, u), (q, v) = torch.linalg.eigh(a), torch.linalg.eigh(b)
    p = torch.where(p < 1e-12, 0, p)
    root = torch.linalg.svdvals((u * p.sqrt()[:, None]).mH @ (v * q.sqrt()[:, None])).sum(-1)
    torch.testing.assert_close(F.fidelity(rho, sigma), root.square().float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(F.bures_distance(rho, sigma), (2 - 2 * root).sqrt().float(), rtol=1e-4, atol=0)
    relative = p.xlogy(p).sum(-1) - ((v.mH @ a @ v).diagonal(0, 1, 2).real * q.log()).sum(-1)
    torch.testing.assert_close(F.relative_entropy(rho, sigma), relative.float(), rtol=1e-4, atol=2e-7)


@pytest.mark.parametrize("function", [F.fidelity, F.bures_distance])
@pytest.mark.parametrize(("theirs", "dim"), [(3, 8), (6, 64), (40, 16)])
def test_a_repeated_ket_has_the_gradient_of_one_ket_with_both_weights(solver, function, theirs, dim):
    """The overlaps then lack a rank, and their rounding must not stand in for it."""
    x, weights, sigma = kets(9, 4, dim), torch.rand(9, 5) + 0.1, F.mix(kets(9, theirs, dim))
    x = x[:, : min(theirs - 1, 4)]
    weights, repeated = weights[:, : x.shape[1] + 1], torch.cat([x, x[:, :1]], 1).requires_grad_()
    joined = torch.cat([weights[:, :1] + weights[:, -1:], weights[:, 1:-1]], 1)
    expected = torch.func.grad(lambda x: function(F.mix(x, joined), sigma).sum())(x)
    expected = torch.cat([expected, expected[:, :1]], 1)
    expected[:, [0, -1]] *= (weights[:, [0, -1]] / joined[:, :1]).unsqueeze(-1)

    def loss(x):
        return function(F.mix(x, weights), sigma).sum()

    torch.testing.assert_close(torch.autograd.grad(loss(repeated), repeated)[0], expected, rtol=1e-3, atol=1e-5)
    if solver == "reference":
        torch.testing.assert_close(torch.func.grad(loss)(repeated), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("weight", [1e-8, 1e-16])
@pytest.mark.parametrize("theirs", [3, 5, 12, None])
def test_a_tiny_weight_keeps_its_steep_slope_in_the_fidelity(solver, theirs, weight):
    x, y = kets(6, 3, 8), kets(6, theirs or 30, 8)
    weights = torch.tensor([0.5, 0.5, weight]).repeat(6, 1).requires_grad_()
    found = F.fidelity(F.mix(x, weights), F.mix(y) if theirs else dense(F.mix(y).to_dense()))
    x, y = [torch.nn.functional.normalize(z.cdouble(), dim=-1) for z in (x, y)]
    shares = (weights.double() / weights.double().sum(-1, True) / y.shape[1]).sqrt()
    expected = torch.linalg.svdvals(shares.unsqueeze(-1) * (x @ y.mH)).sum(-1).square()
    slopes = [torch.autograd.grad(z.sum(), weights)[0][:, -1] for z in (found, expected)]
    torch.testing.assert_close(*slopes, rtol=1e-3, atol=0)


@pytest.mark.parametrize("function", [F.relative_entropy, F.cross_entropy, F.bures_distance, F.trace_distance])
def test_autocast_leaves_the_distance_of_far_states_alone(function):
    rho, sigma = F.mix(kets(200, 20, 64)), 0.5 * F.mix(kets(200, 90, 64)) + dense(torch.eye(64) / 128)
    sigma = F.mix(kets(200, 30, 64)) if function is F.bures_distance else sigma.materialize()
    with torch.autocast("cpu"):
        found = function(rho, sigma)
    torch.testing.assert_close(found, function(rho, sigma), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("ours", "theirs"), [(1e4, 1), (30, 30), (100, 1000), (3, 100), (1, 100), (0.01, 1)])
@pytest.mark.parametrize("shared", [0, 0.999])
def test_the_relative_entropy_of_states_with_any_trace(ours, theirs, shared):
    rho, sigma = F.mix(kets(7, 3, 8)), F.mix(kets(7, 30, 8))
    rho, sigma = ours * rho, dense(theirs * (shared * rho + (1 - shared) * sigma).to_dense())
    with ql.use_backend("reference"):
        expected = F.relative_entropy(rho.to(torch.float64), sigma.to(torch.float64))
    torch.testing.assert_close(F.relative_entropy(rho, sigma), expected.float(), rtol=1e-5, atol=0)


def test_nearly_equal_kets_are_not_taken_for_repeated_ones(solver):
    centre = kets(200, 1, 8)
    x, y = (centre + 0.01 * kets(200, 3, 8)).requires_grad_(), centre + 0.01 * kets(200, 3, 8)
    ours, theirs = [torch.nn.functional.normalize(z.cdouble(), dim=-1) for z in (x, y)]
    values = F.fidelity(F.mix(x), F.mix(y)), torch.linalg.svdvals(ours @ theirs.mH / 3).sum(-1).square()
    found, expected = [torch.autograd.grad(z.sum(), x)[0].flatten(1) for z in values]
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.9) < 0.02
