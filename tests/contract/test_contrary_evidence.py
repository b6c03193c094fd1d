"""`observe` where a population falls below the rounding of float32, against a square-root filter in float64."""

import math

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import evaluate, kets

PROJECTORS = torch.eye(2).diag_embed()[:, None]
WEAK = torch.tensor([[0.8, 0.2], [0.2, 0.8]]).sqrt().diag_embed()[:, None]


def rotation(angle):
    return torch.tensor([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def turning(first, second):
    return torch.tensor([0] * first + [1] * second)


def rooted(ket, kraus, outcomes):
    """The operators of a symbol must be multiples of each other, so that the state stays one ket."""
    ket, found = ket.cdouble() / ket.cdouble().norm(), []
    for symbol in outcomes.tolist():
        images = kraus[symbol].cdouble() @ ket
        found.append(2 * images.norm().log())
        ket = images[0] / images[0].norm()
    return torch.stack(found)


def logarithms(*arguments):
    return F.observe(*arguments)[0]


@pytest.mark.parametrize(("angle", "total"), [(1.0, -41.46), (0.3, -43.55)])
def test_evidence_that_turns(device, angle, total):
    turn = rotation(angle)
    inputs = [torch.tensor([1.0, 0]), turn @ WEAK @ turn.T, turning(20, 40)]
    found, upstream = evaluate(logarithms, inputs, torch.ones(60), device)
    expected, _ = evaluate(rooted, inputs, upstream.double())
    assert found[0].sum().item() == pytest.approx(total, abs=0.1)
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() < 0.02 * exact.norm()


def test_several_operators_and_a_start_whose_smallest_population_is_lost_in_float32(device):
    turn = torch.linalg.qr(kets(5, 5).cdouble()).Q
    chances = torch.tensor([0.8, 0.5, 0.4, 0.3, 0.2], dtype=torch.float64)
    kraus = (turn * torch.stack([chances, 1 - chances]).sqrt()[:, None, None]) @ turn.mH
    kraus = kraus.cfloat() * torch.tensor([0.5, 0.5j, -0.5, 0.5])[:, None, None]
    inputs = [(turn[:, 0] + 1e-5 * turn[:, 4]).cfloat(), kraus, turning(0, 24)]
    found = logarithms(*[x.to(device) for x in inputs]).cpu()
    torch.testing.assert_close(found.double(), rooted(*inputs), rtol=0, atol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
@pytest.mark.parametrize("dim", [2, 7])
def test_no_length_makes_a_state_negative(backend, dim, dtype):
    turn = torch.linalg.qr(kets(dim, dim).cdouble()).Q
    chances = torch.linspace(0.9, 0.1, dim, dtype=torch.float64)
    kraus = ((turn * torch.stack([chances, 1 - chances]).sqrt()[:, None, None]) @ turn.mH).to(dtype.to_complex())
    outcomes = torch.stack([turning(first, 200 - first) for first in range(5, 101, 5)])
    with ql.use_backend(backend if dtype == torch.float32 else "reference"):
        state = F.observe(kets(20, dim).to(kraus.dtype), kraus, outcomes[:, :60])[1]
        for start in (kets(20, dim).to(kraus.dtype), state):
            found, last = F.observe(start, kraus, outcomes.flip(-1))
            assert math.log(0.1) - 1e-4 < found.min() and found.max() < math.log(0.9) + 1e-4
            assert torch.linalg.eigvalsh(last.to_dense().cdouble()).min() > -2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("dim", [2, 19])
def test_an_outcome_that_only_rounding_allows_is_impossible(device, dim):
    turn = torch.linalg.qr(kets(dim, dim)).Q
    first = turn[:, :1] @ turn[:, :1].mH
    kraus = torch.stack([first, torch.eye(dim) - first])[:, None]
    starts = torch.stack([kets(dim), kets(dim), turn[:, 0], turn[:, 0] + 1e-4 * turn[:, 1]])
    outcomes = torch.tensor([[0, 1], [1, 0], [1, 1], [1, 1]])
    found = logarithms(starts.to(device), 1e3 * kraus.to(device), outcomes.to(device)).cpu() - math.log(1e6)
    assert found.isinf().tolist() == [[False, True], [False, True], [True, True], [False, False]]
    assert found[3, 0].item() == pytest.approx(math.log(1e-8), abs=0.02)


def test_small_populations_on_the_axes_stay_exact(device):
    kraus, outcomes = torch.cat([WEAK, PROJECTORS]), torch.tensor([0] * 50 + [3])
    found = logarithms(torch.ones(2, device=device), kraus.to(device), outcomes.to(device))
    assert found[-1].item() == pytest.approx(-50 * math.log(4), abs=1e-4)
