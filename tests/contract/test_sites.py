"""`measure_sites` against the kets written out, and where a product of floats would lose its value."""

import math
from functools import partial, reduce

import pytest
import torch

from qlayers.ops.formulas import unit
from qlayers.ops.measure.measure_sites import MEASURE_SITES
from qlayers.runtime.programs import run
from qlayers.runtime.tensors import kron
from tests.contract.harness import agree, evaluate

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=["real", "complex"])
measure = partial(run, MEASURE_SITES)


@pytest.mark.parametrize(("log", "scaled"), [(False, False), (True, True)])
@pytest.mark.parametrize("sizes", [(3, 5, 4, 2), (9, 2, 2, 16), (2, 3, 3, 1), (133, 1, 2, 3)], ids=str)
def test_is_the_born_rule_of_the_whole_product(device, dtype, log, scaled, sizes):
    batch, operators, sites, dim = sizes

    def textbook(kets, vectors, log, scaled):
        x, v = (unit(reduce(kron, factors.unbind(-2))) for factors in (kets, vectors))
        found = (x @ v.mH).abs().square() * (dim**sites if scaled else 1)
        return found.log() if log else found

    kets, vectors = (torch.randn(rows, sites, dim, dtype=dtype) for rows in (batch, operators))
    agree(measure, textbook, kets, vectors, log, scaled, device=device)


def test_neither_underflows_nor_overflows_on_the_way(device, dtype):
    """The first ten sites have a product of 1e-400. Scaling the others undoes two of them."""
    kets, vectors = torch.eye(16, dtype=dtype)[0].repeat(76, 1), torch.eye(16, dtype=dtype)[0].repeat(1, 76, 1)
    kets[:10, 0], kets[:10, 1] = 1e-20, 1
    lengths = 2.0 ** torch.randint(-50, 120, (76, 1))
    operands = [(kets * lengths).to(device), (vectors * lengths).to(device)]
    assert measure(*operands, True, False).item() == pytest.approx(10 * math.log(1e-40), rel=1e-6)
    fewer = [x[..., 8:, :] for x in operands]
    assert measure(*fewer, False, True).item() == pytest.approx(1e-80 * 16**68, rel=1e-6)


def test_a_product_that_underflows_keeps_its_gradient(device, dtype):
    kets, vectors = torch.tensor([[[1, 1e-30]]], dtype=dtype), torch.tensor([[[0, 1]]], dtype=dtype)
    (found, slopes, _), _ = evaluate(measure, [kets, vectors, False, False], torch.ones(1, 1), device)
    assert found == 0
    assert slopes[0, 0, 1].real.item() == pytest.approx(2e-30, rel=1e-6, abs=0)
    assert measure(kets.to(device), vectors.to(device), True, False).item() == pytest.approx(math.log(1e-60))


@pytest.mark.parametrize("log", [False, True])
def test_zero_and_orthogonal_sites_give_zero_and_send_no_gradient(device, dtype, log):
    kets, vectors = torch.randn(4, 11, 2, dtype=dtype), torch.randn(3, 11, 2, dtype=dtype)
    kets[0, 3], kets[1, 9] = 0, vectors[2, 9].flip(0).conj() * torch.tensor([1, -1])
    dead = torch.zeros(4, 3, dtype=torch.bool)
    dead[0], dead[1, 2] = True, True
    upstream = torch.randn(4, 3)
    found, _ = evaluate(measure, [kets, vectors, log, False], upstream, device)
    assert torch.equal(found[0] == (-torch.inf if log else 0), dead)
    assert not found[1][0].any()

    def of_the_others(kets, vectors):
        return torch.stack([MEASURE_SITES.formula(kets[b], vectors[g, None], log, False) for b, g in (~dead).nonzero()])

    expected, _ = evaluate(of_the_others, [kets, vectors], upstream[~dead, None])
    torch.testing.assert_close(found[1:], expected[1:])


def test_nan_stays_in_its_row(device, dtype):
    kets, vectors = torch.randn(3, 5, 2, dtype=dtype, device=device), torch.randn(2, 5, 2, dtype=dtype, device=device)
    kets[1, 2, 0], kets[2, 0, 1] = torch.nan, torch.inf
    for log in (False, True):
        assert measure(kets, vectors, log, False).isnan().tolist() == [[False] * 2, [True] * 2, [True] * 2]


def test_second_derivatives_at_an_orthogonal_site(dtype):
    kets, vectors = (torch.randn(2, 3, 2, dtype=torch.promote_types(dtype, torch.float64)) for _ in range(2))
    kets[0, 1], vectors[0, 1] = torch.eye(2)
    leaves = kets.requires_grad_(), vectors.requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x, v: measure(x, v, False, True), leaves, fast_mode=True)
