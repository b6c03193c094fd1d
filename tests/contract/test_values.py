"""Values that rounding, or a matrix that is not Hermitian, must not spoil. On every back end and every form."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import agree, kets
from tests.contract.kinds import DIM, DIMS, MIXED, example, hermitian_part, positive
from tests.contract.test_core import matrix_algebras, measure_matrix, mixture_algebras
from tests.contract.textbook import measure

dense = ql.DensityMatrix.from_dense


def basis_of(dim, device="cpu"):
    return torch.linalg.qr(kets(dim, dim)).Q.to(device)


# Each makes basis states, whose probabilities are exactly zero or one, from a basis [6, 6].
FORMS = {
    "kets": lambda basis: 3 * basis,
    "mixture": lambda basis: F.mix(basis[:, None].expand(-1, 9, -1), torch.rand(9, device=basis.device)),
    "sum": lambda basis: 0.3 * F.mix(basis[:, None]) + 0.7 * F.mix(basis[:, None]),
    "dense": lambda basis: dense(F.mix(basis[:, None]).to_dense()),
    "window": lambda basis: F.mix(basis[:, None].expand(-1, 3, -1), "norm", window=3),
    "evolved": lambda basis: F.evolve(F.mix(torch.eye(DIM, device=basis.device)[:, None]), basis.mT),
}


def assert_in_range(values):
    assert values.min() >= 0
    assert values.max() <= 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "algebra",
    ["measure_kets", "measure_kets_via_matrix", "measure_matrix_projectors", "measure_matrix_matvec"],
    indirect=True,
)
def test_probabilities_lie_between_zero_and_one(device, algebra, form):
    basis = basis_of(DIM, device)
    found = F.measure(FORMS[form](basis), torch.cat([basis * scale for scale in (1, 3j, 0.7)]))
    assert_in_range(found)
    torch.testing.assert_close(found, found.round(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", ["kets", "mixture", "dense"])
def test_measures_of_two_states_stay_in_range(first, second):
    for _ in range(5):
        basis = basis_of(DIM)
        a, b = FORMS[first](basis), FORMS[second](basis)
        a = ql.DensityMatrix.from_state(a[:, 0] if first == "window" else a)
        for function in (F.overlap, F.fidelity, F.trace_distance):
            assert_in_range(function(a[:, None], b[None]))
        assert_in_range(F.purity(a))
        assert_in_range(F.expectation(a, ql.DensityMatrix.from_state(basis).to_dense()))
        assert F.entropy(a).min() >= 0


def test_products_and_entangled_states_stay_in_range(device):
    x, y = basis_of(3, device).repeat(4, 1), basis_of(4, device).repeat(3, 1)
    for state in (F.tensor_product(x, y), F.entangle(x, y, torch.ones(3, 4, device=device))):
        for vectors in (F.tensor_product(x, y), state.to_dense()):
            assert_in_range(F.measure(state, vectors))
        assert F.entanglement_entropy(state.to_dense(), (3, 4)).min() >= 0


@pytest.mark.parametrize(
    "algebra",
    ["measure_kets", "measure_kets_via_matrix", "measure_matrix_projectors", "measure_matrix_matvec"],
    indirect=True,
)
def test_true_values_outside_the_range_stay(device, algebra):
    basis = basis_of(DIM, device)
    a, b = F.mix(basis[:1]), F.mix(basis[1:2])
    for state, expected in [(1e-6 * (a - b), [1e-6, -1e-6]), (a + a, [2.0, 0.0]), (-1e-9 * a, [-1e-9, 0.0])]:
        for form in (state, dense(state.to_dense())):
            found = F.measure(form, basis[:2]).cpu()
            torch.testing.assert_close(found, torch.tensor(expected), rtol=0, atol=1e-5 * abs(expected[0]))


@matrix_algebras
def test_the_gradient_passes_through_a_clamp(device, algebra):
    matrix = torch.diag(torch.tensor([1 + 1e-6, -1e-6])).cfloat().to(device).requires_grad_()
    found = measure_matrix(matrix, torch.eye(2, device=device))
    assert found.tolist() == [1, 0]
    assert torch.equal(torch.autograd.grad(found.sum(), matrix)[0].cpu(), torch.eye(2).cfloat())


@matrix_algebras
@pytest.mark.parametrize(("batch", "dim", "operators"), [(1, 5, 3), (9, 37, 2), (3, 35, 19)])
def test_a_matrix_stands_for_its_hermitian_part(device, algebra, batch, dim, operators):
    inputs = kets(batch, dim, dim), kets(operators, dim)
    agree(measure_matrix, lambda m, vectors: measure(hermitian_part(m), vectors), *inputs, device=device)


READERS = {
    "to_dense": lambda rho, x: rho.to_dense(),
    "purity": lambda rho, x: F.purity(rho),
    "overlap": lambda rho, x: F.overlap(rho, F.mix(x[:2])) + F.overlap(rho, 2 * rho),
    "expectation": lambda rho, x: F.expectation(rho, x[None]) + F.expectation(rho, x.expand(70, -1, -1)),
    "channel": lambda rho, x: F.apply_channel(rho, x[None]).to_dense(),
    "lindblad": lambda rho, x: F.lindblad_step(rho, x, x[None], 0.1).to_dense(),
    "partial_trace": lambda rho, x: F.partial_trace(rho, DIMS, [0]).to_dense(),
    "tensor_product": lambda rho, x: F.tensor_product(rho, rho).to_dense(),
    "mix": lambda rho, x: F.mix(rho).to_dense() + F.mix(rho, window=2).to_dense(),
    "entropy": lambda rho, x: F.entropy(rho),
    "fidelity": lambda rho, x: F.fidelity(rho, F.mix(x)) + F.fidelity(rho, F.mix(x[:2])) + F.fidelity(rho, x[0]),
    "trace_distance": lambda rho, x: F.trace_distance(rho, F.mix(x)),
}


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_every_reader_sees_the_hermitian_part(reader):
    rho, skew, x = positive(3, DIM), 0.1j * hermitian_part(kets(3, DIM, DIM)), kets(DIM, DIM)
    torch.testing.assert_close(reader(dense(rho + skew), x), reader(dense(rho), x), rtol=1e-4, atol=1e-5)


@mixture_algebras
def test_a_weight_of_zero_can_come_back(device, algebra):
    x, vectors = kets(2, 3, 5), kets(4, 5)

    def through_a_channel(weights):
        return F.measure(
            F.apply_channel(F.mix(x.to(device), weights), torch.eye(5, device=device)[None]), vectors.to(device)
        )

    def plain(weights):
        each = F.measure(x.cdouble(), vectors.cdouble())
        return (weights[..., None] * each).sum(-2) / weights.sum(-1, True)

    def formula(weights):
        with ql.use_backend("reference"):
            return plain(weights)

    agree(through_a_channel, formula, torch.tensor([[0.5, 0.5, 0], [0, 1, 0]]), device=device)


@pytest.mark.parametrize("distance", [F.trace_distance, F.fidelity, F.overlap])
@pytest.mark.parametrize("form", [lambda rho: rho, lambda rho: dense(rho.to_dense())], ids=["kets", "dense"])
@pytest.mark.parametrize("rank", [1, 2])
def test_the_slope_at_a_weight_of_zero_is_the_one_sided_one(distance, form, rank):
    x, other = kets(3, 8).cdouble(), F.mix(kets(rank, 8).cdouble())
    weights = torch.tensor([0.3, 0.7, 0.0], dtype=torch.float64, requires_grad=True)

    def value(weights):
        return distance(form(F.mix(x, weights)), form(other))

    expected = (value(weights + torch.tensor([0, 0, 1e-6], dtype=torch.float64)) - value(weights)) / 1e-6
    assert torch.autograd.grad(value(weights), weights)[0][2].item() == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_fidelity_keeps_small_eigenvalues(dtype):
    values = torch.tensor([1 - 255e-7, *[1e-7] * 255], dtype=torch.float64)
    rho, flat = dense(torch.diag(values).to(dtype)), dense(torch.eye(256, dtype=dtype) / 256)
    assert F.fidelity(rho, flat).item() == pytest.approx(values.sqrt().sum().item() ** 2 / 256, rel=1e-5)
    mixture = F.mix(kets(4, 9).to(dtype), torch.tensor([1, 1e-4, 1e-8, 1e-12]))
    assert F.fidelity(mixture, mixture).item() == pytest.approx(1, abs=1e-6 if dtype == torch.complex64 else 1e-13)


@pytest.mark.parametrize(("calls", "steps"), [(1, 3000), (300, 1)])
def test_many_lindblad_steps_keep_the_trace(calls, steps):
    hamiltonian, jumps, rho = kets(4, 4), 0.3 * kets(2, 4, 4), F.mix(kets(20, 2, 4))
    for _ in range(calls):
        rho = F.lindblad_step(rho, hamiltonian, jumps, 0.01, steps)
    assert (rho.trace() - 1).abs().max() < 2e-6


@pytest.mark.parametrize("kind", MIXED)
def test_a_zero_state_over_its_trace_is_zero(kind):
    zero = torch.zeros((), requires_grad=True)
    rho = zero * example(kind)
    found = (rho / rho.trace()).to_dense()
    assert not found.any()
    assert torch.autograd.grad(found.real.sum(), zero)[0].isfinite()
