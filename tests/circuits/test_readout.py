"""`pauli_expectations` on every kind of state."""

import functools

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.circuits import textbook
from tests.contract import textbook as states
from tests.contract.conftest import poisoned_buffers  # noqa: F401
from tests.contract.harness import agree, kets, ragged_mask
from tests.contract.kinds import gated, hermitian_part, in_windows, positive, projector


def check(kets, paulis, **settings):
    return agree(F.pauli_expectations, textbook.pauli_expectations, kets, paulis, **settings)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize(("qubits", "paulis"), [(1, "zx"), (4, "z"), (5, "xyz"), (8, "yz"), (11, "zxy")])
def test_kets(device, qubits, paulis, real):
    check(torch.randn(2, 2**qubits, dtype=torch.float32 if real else torch.complex64), paulis, device=device)


@pytest.mark.parametrize("qubits", [3, 11])
def test_a_length_does_not_matter_and_padding_reads_zero(device, qubits):
    lengths, x = torch.tensor([1e-30, 1e30, 0, 1], device=device)[:, None], kets(4, 2**qubits).to(device)
    x[3, : 2**qubits // 2] = 0  # in the wider ket, a whole block
    found = F.pauli_expectations(scaled := (x * lengths).requires_grad_(), "xyz")
    expected = textbook.pauli_expectations(plain := (x * (lengths != 0)).cpu().cdouble().requires_grad_(), "xyz")
    upstream = torch.randn(found.shape)
    gradient = torch.autograd.grad(found, scaled, upstream.to(device))[0] * lengths.where(lengths != 0, 1)
    exact = expected.float(), torch.autograd.grad(expected, plain, upstream.double())[0].cfloat()
    torch.testing.assert_close((found.cpu(), gradient.cpu()), exact, rtol=1e-4, atol=1e-6)


def test_values_stay_within_one(device):
    factors = torch.tensor([[1, 1], [1, -1j], [0, 1]])
    x = kets(200, 1) * states.kron(*factors)
    assert F.pauli_expectations(x.to(device), "xyz").abs().max() == 1


def test_repeated_letters_and_no_qubits():
    check(kets(2, 3, 8), "zxz")
    for state in (kets(3, 1), F.mix(kets(3, 2, 1))):
        assert F.pauli_expectations(state, "xz").shape == (3, 0)


def from_matrices(rho, paulis):
    qubits = rho.shape[-1].bit_length() - 1
    eyes = [torch.eye(2**count) for count in range(qubits)]
    placed = [
        functools.reduce(torch.kron, (eyes[wire], textbook.PAULIS[letter], eyes[-1 - wire]))
        for letter in paulis
        for wire in range(qubits)
    ]
    return torch.einsum("...ij,gji->...g", rho, torch.stack(placed).to(rho.dtype)).real


KINDS = {
    "product": (
        F.tensor_product,
        lambda *xs: projector(states.kron(*xs)),
        lambda: (kets(3, 2), kets(2, 1, 2), kets(3, 4) * torch.tensor([[1], [0], [1]]), kets(2)),
    ),
    "entangled": (F.entangle, lambda *xs: projector(gated(*xs)), lambda: (kets(3, 2), kets(3, 4), kets(2, 4))),
    "mixture": (
        lambda x, mask: F.mix(x, None, mask),
        lambda x, mask: states.mix(x, None, mask),
        lambda: (kets(3, 5, 64), ragged_mask(3, 5)),
    ),
    "windows": (
        lambda x, mask: F.mix(x, None, mask, window=2),
        lambda x, mask: in_windows(x, None, mask, 2),
        lambda: (kets(2, 3, 32), ragged_mask(2, 3)),
    ),
    "dense": (ql.DensityMatrix.from_dense, hermitian_part, lambda: (3 * positive(2, 32),)),
    "small dense": (ql.DensityMatrix.from_dense, hermitian_part, lambda: (positive(2, 4),)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_states(kind):
    build, written_out, make = KINDS[kind]
    agree(
        lambda *xs: F.pauli_expectations(build(*xs), "yzx"), lambda *xs: from_matrices(written_out(*xs), "yzx"), *make()
    )


def test_products_of_many_qubits_are_not_written_out():
    factors = kets(100, 3, 5, 2)
    expected = textbook.pauli_expectations(factors, "xz").float().movedim(0, -1)
    torch.testing.assert_close(F.pauli_expectations(F.tensor_product(*factors), "xz"), expected.flatten(-2))
    mixture = F.mix(F.tensor_product(*factors[:30]))
    torch.testing.assert_close(F.pauli_expectations(mixture, "xz"), expected[..., :30].flatten(-2).mean(1))


def test_a_product_whose_factor_was_changed_is_refused():
    state = F.tensor_product(factor := kets(2), kets(2))
    factor.mul_(1j)
    with pytest.raises(RuntimeError, match="changed in place"):
        F.pauli_expectations(state)


def test_mistakes():
    for state in (kets(6), F.mix(kets(2, 6)), F.tensor_product(kets(2), kets(3))):
        with pytest.raises(ValueError, match="power of two"):
            F.pauli_expectations(state)
    for paulis in ("", "Z", "xaz"):
        with pytest.raises(ValueError, match="x, y and z"):
            ql.PauliReadout(paulis)
    with pytest.raises(ValueError, match="from_dense"):
        F.pauli_expectations(positive(4))
