"""Attaching fresh subsystems, applying gates and discarding some subsystems is one channel of the small space."""

import math

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests import overrule
from tests.contract.harness import agree, kets
from tests.contract.kinds import hermitian_part
from tests.contract.test_loops import dense, kron, outer, traced, unitary


def attached(how, rho, fresh):
    if how == "by a channel":
        return F.apply_channel(rho, kron(torch.eye(3), F.unit(fresh)[..., None])[..., None, :, :])
    return F.tensor_product(*(rho, fresh)[:: 1 if how == "after" else -1])


@pytest.mark.parametrize("keep", [0, 1])
@pytest.mark.parametrize("batches", [((), ()), ((5,), ()), ((), (5,))], ids=str)
@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("how", ["before", "after", "by a channel"])
def test_values_and_gradients(how, real, batches, keep):
    dims, halves = ((2, 2, 3), (4, 3)) if how == "before" else ((3, 2, 2), (3, 4))

    def ours(rho, fresh, first, second):
        joint = F.evolve(attached(how, dense(rho), fresh), first, dims=dims, on=(0, 1))
        return F.partial_trace(F.evolve(joint, second, dims=dims, on=(1, 2)), halves, keep).to_dense()

    def formula(rho, fresh, first, second):
        joint = kron(*(hermitian_part(rho + 0j), outer(fresh + 0j))[:: -1 if how == "before" else 1])
        gates = kron(torch.eye(dims[0]), second + 0j) @ kron(first + 0j, torch.eye(dims[2]))
        return traced(gates @ joint @ gates.mH, halves, keep)

    sides = [math.prod(dims[i : i + 2]) for i in (0, 1)]
    inputs = kets(5, 3, 3), kets(*batches[0], 4), kets(*batches[1], sides[0], sides[0]), kets(sides[1], sides[1])
    with overrule.favouring("constant"):  # the basis that goes through the gates
        agree(ours, formula, *[x.real if real else x for x in inputs])


def test_a_masked_nan_in_a_fresh_ket_or_a_gate_reaches_nothing():
    mask, fresh, gates = torch.arange(5) != 2, kets(5, 2), unitary(5, 2)
    fresh[2] = gates[2] = torch.nan
    rho, shared = kets(3, 3).requires_grad_(), unitary(6).requires_grad_()

    def mixed(fresh, gates, mask):
        joint = F.evolve(F.tensor_product(dense(rho @ rho.mH), fresh), gates, dims=(3, 2), on=1)
        found = F.mix(F.partial_trace(F.evolve(joint, shared, dims=(3, 2), on=(1, 0)), (3, 2), 0), mask=mask).to_dense()
        return found, *torch.autograd.grad(found.real.square().sum(), (rho, shared))

    with overrule.favouring("constant"):
        torch.testing.assert_close(mixed(fresh, gates, mask), mixed(fresh[mask], gates[mask], None))


@pytest.mark.parametrize("how", ["after", "by a channel"])
def test_a_deep_net_of_them_never_forms_a_matrix_of_the_large_space(how):
    def net(rho, dims=(16, 2, 2, 2, 2)):
        for _ in range(7):
            fresh = torch.eye(16)[0]
            extend = kron(torch.eye(16), fresh[:, None])[None]
            rho = F.tensor_product(rho, fresh) if how == "after" else F.apply_channel(rho, extend)
            for qubit in range(1, 5):
                rho = F.evolve(rho, unitary(32), dims=dims, on=(qubit, 0))
            rho = F.partial_trace(rho, dims, range(1, 5))
        return F.purity(rho)

    steps = ql.explain(net, F.mix(kets(1000, 20, 16)))
    largest = max(math.prod(sorted(step.sizes.values())[-3:]) for step in steps if step.operation != "matmul")
    assert largest < 1000 * 256**2 / 8


def test_a_masked_nan_stays_out_of_the_gradients_of_two_deep_layers():
    x, gates, mask = kets(3, 5, 4), unitary(2, 15, 4).requires_grad_(), torch.arange(5) != 2

    def gradient(rho):
        for layer in gates[0], gates[1, :5]:
            rho = F.tensor_product(ql.DensityMatrix.from_state(rho), torch.eye(2)[0])
            for step, gate in enumerate(layer):
                rho = F.evolve(rho, gate, dims=(2, 2, 2), on=(step % 2, 2))
            rho = F.partial_trace(rho, (4, 2), 0)
        return torch.autograd.grad(F.purity(F.mix(rho, mask=mask)).sum(), gates)

    torch.testing.assert_close(gradient(x.index_fill(1, torch.tensor(2), torch.nan)), gradient(x))
