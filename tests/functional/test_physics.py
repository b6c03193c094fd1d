"""The toolbox against QuTiP and against values that any textbook gives."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import hermitian, kets
from tests.contract.kinds import DIM, DIMS, KINDS, dense, example

qutip = pytest.importorskip("qutip")

PAULI = torch.tensor([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]])
LOWER = torch.tensor([[[0.0, 1.0], [0.0, 0.0]]])
BELL = F.entangle(torch.ones(2), torch.ones(2), torch.eye(2))


def operator(matrix, dims=DIMS):
    return qutip.Qobj(matrix.detach().numpy(), dims=[list(dims)] * 2)


def same(found, expected, tolerance=2e-6):
    expected = expected.full() if isinstance(expected, qutip.Qobj) else expected
    np.testing.assert_allclose(found.detach().numpy(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_against_qutip(kind):
    state, other = example(kind)[0, 1], example("mixture")[0, 0]
    rho, sigma = operator(dense(state)), operator(dense(other))
    observables, vectors = hermitian(3, DIM), F.unit(kets(3, DIM))
    unitary, kraus = ql.Unitary(DIM).matrix, ql.Channel(DIM, DIM, 3).kraus
    same(F.expectation(state, observables), [qutip.expect(operator(a), rho) for a in observables])
    same(F.measure(state, vectors), [qutip.expect(rho, qutip.Qobj(v.numpy(), dims=[[2, 3], [1]])) for v in vectors])
    same(dense(F.evolve(state, unitary)), rho.transform(operator(unitary)))
    same(dense(F.apply_channel(state, kraus)), qutip.kraus_to_super([operator(k) for k in kraus])(rho))
    same(dense(F.partial_trace(state, DIMS, [0])), rho.ptrace(0))
    same(dense(F.partial_trace(state, DIMS, [1, 0])), rho.permute([1, 0]))
    same(dense(F.tensor_product(state, other)), qutip.tensor(rho, sigma))
    same(F.overlap(state, other), rho.overlap(sigma).real)
    same(F.purity(ql.DensityMatrix.from_state(state)), rho.purity())


@pytest.mark.parametrize("keep", [[0], [1], [2], [2, 0], [1, 2], [2, 0, 1], []])
@pytest.mark.parametrize("factor_dims", [(24,), (2, 3, 4), (2, 3, 2, 2), (4, 6)])
def test_partial_trace_of_three_subsystems(keep, factor_dims):
    mixture = F.mix(F.tensor_product(*[kets(3, dim) for dim in factor_dims]))
    rho = operator(mixture.to_dense(), (2, 3, 4))
    expected = rho.ptrace(sorted(keep)).permute([sorted(keep).index(i) for i in keep]) if keep else [[1]]
    for state in (mixture, ql.DensityMatrix.from_dense(mixture.to_dense())):
        same(F.partial_trace(state, (2, 3, 4), keep).to_dense(), expected)


def test_bell_state():
    half = F.partial_trace(BELL, (2, 2), [0])
    assert_close(half.to_dense().real, torch.eye(2) / 2)
    assert_close(F.purity(half), torch.tensor(0.5))
    assert_close(F.purity(BELL), torch.tensor(1.0))
    correlations = torch.stack([torch.kron(a, a) for a in PAULI])
    assert_close(F.expectation(BELL, correlations), torch.tensor([1.0, -1.0, 1.0]))


def test_bell_state_reaches_the_tsirelson_bound():
    def correlation(first, second):
        outcomes = [torch.tensor([[math.cos(a), math.sin(a)], [-math.sin(a), math.cos(a)]]) for a in (first, second)]
        vectors = F.tensor_product(outcomes[0].repeat_interleave(2, 0), outcomes[1].repeat(2, 1))
        return F.measure(BELL, vectors) @ torch.tensor([1.0, -1.0, -1.0, 1.0])

    a, b, c, d = (turn * math.pi / 8 for turn in range(4))
    chsh = correlation(a, b) - correlation(a, d) + correlation(c, b) + correlation(c, d)
    assert_close(chsh, torch.tensor(2 * math.sqrt(2)))


def test_ghz_state():
    ghz = torch.tensor([1.0, 0, 0, 0, 0, 0, 0, 1])
    assert_close(F.partial_trace(ghz, (2, 2, 2), [0, 2]).to_dense().real, torch.diag(torch.tensor([0.5, 0, 0, 0.5])))
    x, y, _ = PAULI
    mermin = torch.stack([torch.kron(torch.kron(a, b), c) for a, b, c in ((x, x, x), (x, y, y), (y, x, y), (y, y, x))])
    assert_close(F.expectation(ghz, mermin), torch.tensor([1.0, -1.0, -1.0, -1.0]))


@pytest.mark.parametrize("loss", [0.0, 0.36, 1.0])
def test_amplitude_damping(loss):
    kraus = torch.tensor([[[1, 0], [0, math.sqrt(1 - loss)]], [[0, math.sqrt(loss)], [0, 0]]])
    for damp in (lambda state: F.apply_channel(state, kraus), ql.Channel.from_kraus(kraus)):
        same(F.expectation(damp(torch.tensor([1, 1j])), PAULI), [0, math.sqrt(1 - loss), loss])


def test_lindblad_solution_of_a_precessing_qubit_that_decays():
    frequency, rate, time = 3.0, 0.5, 2.0
    rho = F.lindblad_step(torch.ones(2), frequency / 2 * PAULI[2], math.sqrt(rate) * LOWER, time / 100, steps=100)
    radius, angle = math.exp(-rate * time / 2), frequency * time
    same(F.expectation(rho, PAULI), [radius * math.cos(angle), radius * math.sin(angle), 1 - radius**2], 1e-5)


def test_lindblad_steps_converge_to_qutip_at_second_order():
    state, hamiltonian, jumps = (x.to(torch.complex128) for x in (kets(DIM), hermitian(DIM), kets(2, DIM, DIM) / 4))
    generator = qutip.liouvillian(operator(hamiltonian), [operator(jump) for jump in jumps])
    exact = generator.expm()(operator(dense(state))).full()
    coarse, fine = (
        np.abs(dense(F.lindblad_step(state, hamiltonian, jumps, 1 / steps, steps)).numpy() - exact).max()
        for steps in (40, 80)
    )
    assert fine < 1e-4
    assert 3.6 < coarse / fine < 4.4


def test_lindblad_step_is_exact_without_jumps_and_decays_fully_in_a_long_step():
    state, hamiltonian = kets(DIM), hermitian(DIM)
    expected = dense(F.evolve(state, torch.linalg.matrix_exp(-7j * hamiltonian.to(torch.complex128)).to(state.dtype)))
    for jumps in (kets(0, DIM, DIM), torch.zeros(2, DIM, DIM)):
        assert_close(dense(F.lindblad_step(state, hamiltonian, jumps, 7.0)), expected)
    same(dense(F.lindblad_step(torch.ones(2), PAULI[2], LOWER, 1000.0)), [[1, 0], [0, 0]])


@pytest.mark.parametrize("step_size", [0, 1e-6, 1, 1e3, 1e9, 1e30])
@pytest.mark.parametrize("singular", [False, True])
def test_lindblad_step_is_a_channel_at_any_step_size(step_size, singular):
    hamiltonian, jumps = (torch.zeros(3, 3), torch.ones(1, 3, 3)) if singular else (hermitian(3), kets(2, 3, 3))
    identity, jumps = torch.eye(3), jumps.requires_grad_()
    # Acting on one half of a maximally entangled pair gives the Choi matrix.
    extended = torch.kron(hamiltonian.contiguous(), identity), torch.kron(jumps, identity[None])
    choi = F.lindblad_step(identity.flatten(), *extended, step_size)
    assert torch.linalg.eigvalsh(choi.to_dense()).min() > -1e-6
    assert_close(F.lindblad_step(kets(9, 3), hamiltonian, jumps, step_size).trace(), torch.ones(9))
    assert torch.autograd.grad(F.purity(choi), jumps)[0].isfinite().all()


def test_two_paths_interfere_as_their_amplitudes_do():
    p, q, theta = torch.rand(5), torch.rand(5), torch.randn(5)
    amplitudes = 0.6 * p.sqrt() + 0.8 * F.polar(q.sqrt(), theta)
    assert_close(F.interfere(p, q, theta, 3.0, 4.0), F.measure(amplitudes, torch.eye(5)))
    assert_close(F.interfere(p, q, math.pi / 2, normalize=False), (p + q) / 2)


def test_reduced_measurement_vectors_measure_one_subsystem():
    """tr(ρ · tr_B vv†) = ⟨v|ρ ⊗ I|v⟩, which gives a model of several modalities a prediction from one."""
    rho, vectors = F.mix(kets(4, 5, 2), window=2), kets(7, 6)
    expected = 3 * F.measure(F.tensor_product(rho, F.mix(torch.eye(3))), vectors)
    assert_close(F.expectation(rho, F.partial_trace(vectors, DIMS, [0])), expected)
