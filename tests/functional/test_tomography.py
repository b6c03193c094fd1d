import pytest
import torch

import qlayers.functional as F
from qlayers import DensityMatrix, use_backend


def kets(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype)


@pytest.mark.parametrize(("dim", "count"), [(1, 2), (2, 3), (2, 6), (3, 20), (5, 60)])
def test_enough_measurements_give_the_state_back(dim, count):
    rho, vectors = F.mix(kets(2, 3, 4, dim)), kets(count, dim)
    estimate = F.estimate_state(F.measure(rho, vectors), vectors)
    torch.testing.assert_close(estimate.to_dense(), rho.to_dense())


def test_one_basis_gives_the_state_without_its_coherences():
    basis = torch.linalg.qr(kets(6, 6)).Q  # its projectors sum to the identity only within rounding
    p = torch.rand(4, 6).softmax(-1)
    torch.testing.assert_close(F.estimate_state(p, basis).to_dense(), F.mix(basis.expand(4, 6, 6), p).to_dense())


def test_contradictions_are_averaged_and_zero_vectors_ignored():
    vectors = torch.tensor([[1.0, 0.0], [3.0, 0.0], [0.0, 0.0]])
    estimate = F.estimate_state(torch.tensor([0.6, 0.8, 0.1]), vectors)
    torch.testing.assert_close(estimate.to_dense().real, torch.tensor([[0.7, 0.0], [0.0, 0.3]]))


def test_impossible_probabilities_show_in_the_purity():
    estimate = F.estimate_state(torch.ones(3), torch.tensor([[1, 1], [1, 1j], [1, 0]]))
    torch.testing.assert_close(F.purity(estimate), torch.tensor(2.0))  # a Bloch vector of length √3


def test_no_measurement_gives_the_maximally_mixed_state():
    estimate = F.estimate_state(torch.empty(2, 0), kets(0, 4))
    assert isinstance(estimate, DensityMatrix)
    torch.testing.assert_close(estimate.to_dense().real, torch.eye(4).expand(2, 4, 4) / 4)


def test_gradients():
    p = torch.rand(2, 5, dtype=torch.float64, requires_grad=True)
    vectors = kets(5, 3, dtype=torch.complex128).requires_grad_()
    assert torch.autograd.gradcheck(lambda *inputs: F.estimate_state(*inputs).to_dense(), (p, vectors), fast_mode=True)


def test_a_vector_for_each_probability_is_required():
    with pytest.raises(ValueError, match=r"shape \[3, D\], one row for each probability"):
        F.estimate_state(torch.rand(3), kets(4, 2))


def test_single_precision_is_served_under_a_forced_back_end():
    p, vectors = torch.rand(3), kets(3, 2)
    with use_backend("native"):
        found = F.estimate_state(p, vectors)
    torch.testing.assert_close(found.to_dense(), F.estimate_state(p, vectors).to_dense())
