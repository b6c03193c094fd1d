"""The spectral records against textbook forms: each rule, real matrices, and the weights of a mixture."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from qlayers.ops.spectral.common import spectrum_of
from qlayers.ops.spectral.eigenvalues import EIGENVALUES
from qlayers.ops.spectral.entanglement_entropy import ENTANGLEMENT_ENTROPY
from qlayers.ops.spectral.matrix_log import MATRIX_LOG
from qlayers.ops.spectral.spectral_sum import SPECTRAL_SUM
from qlayers.runtime.autograd import run
from tests.contract.harness import evaluate
from tests.spectra.test_jacobi import RULES

BOTH = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def textbook(matrices, rule, alpha):
    values = torch.linalg.eigvalsh(matrices).clamp_min(0)
    values = values * (values > 1e-14)
    if rule in ("entropy", "absolute"):
        return (-torch.xlogy(values, values) if rule == "entropy" else values).sum(-1)
    total = (values**alpha).sum(-1)
    return total if rule == "power" else total.log() / (1 - alpha)


def mixture(kets, weights):
    units = torch.nn.functional.normalize(kets, dim=-1)
    return (units * (weights / weights.sum(-1, True)).unsqueeze(-1)).mT @ units.conj()


@BOTH
@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("shape", [(3, 5), (5, 3)], ids=str)
def test_values_and_two_derivatives(solver, dtype, rule, shape):
    x, weights = torch.randn(shape, dtype=dtype, requires_grad=True), (0.1 + torch.rand(shape[0])).double()
    cases = [
        (lambda x, _: run(SPECTRAL_SUM, x @ x.mH, *rule), x @ x.mH),
        (lambda x, _: run(ENTANGLEMENT_ENTROPY, x, None, *rule), x @ x.mH / x.norm() ** 2),
        (lambda x, w: run(ENTANGLEMENT_ENTROPY, x, w, *rule), mixture(x, weights)),
    ]
    for function, matrix in cases:
        torch.testing.assert_close(function(x, weights), textbook(matrix, *rule))
        assert gradcheck(function, (x, weights.requires_grad_()), fast_mode=True)
        assert gradgradcheck(function, (x, weights), fast_mode=True)


@BOTH
@pytest.mark.parametrize("weight", [0, 1e-300, 1e-30])
@pytest.mark.parametrize("shape", [(4, 6), (6, 4)], ids=str)
def test_a_vanishing_weight_has_its_one_sided_slope(solver, dtype, weight, shape):
    x, weights = torch.randn(shape, dtype=dtype), (0.1 + torch.rand(shape[0])).double()
    weights[0] = weight
    found, upstream = evaluate(lambda x, w: run(ENTANGLEMENT_ENTROPY, x, w, "power", 2.0), [x, weights])
    torch.testing.assert_close(found, evaluate(lambda x, w: mixture(x, w).norm() ** 2, [x, weights], upstream)[0])

    def entropy(x, weights):
        return run(ENTANGLEMENT_ENTROPY, x, weights, "entropy", 1.0)

    one, step = torch.ones(()), 1e-7 * torch.eye(shape[0])[0].double()
    assert all(part.isfinite().all() for part in evaluate(entropy, [x, weights], one)[0])
    x[0] = x[1] - 2 * x[2]  # inside the support, where the true slope is finite
    slope = (entropy(x, weights + step) - entropy(x, weights)) / step[0]
    torch.testing.assert_close(evaluate(entropy, [x, weights], one)[0][2][0], slope, rtol=1e-4, atol=1e-4)


@BOTH
@pytest.mark.parametrize("shape", [(4, 6), (6, 3)], ids=str)
def test_lengths_and_padding_do_not_count(solver, dtype, shape):
    def entropy(x, weights):
        return run(ENTANGLEMENT_ENTROPY, x, weights, "entropy", 1.0)

    x, weights = torch.randn(shape, dtype=dtype), torch.rand(shape[0]).double()
    expected, upstream = evaluate(entropy, [x[1:], weights[1:]])
    lengths = torch.tensor([0, 1e-200, 1e200, 3, 1e-9, 1], dtype=torch.float64)[: shape[0], None]
    weights[0] = torch.nan
    (value, slopes, weight_slopes), _ = evaluate(entropy, [x * lengths, weights * 1e-100], upstream)
    torch.testing.assert_close([value, (slopes * lengths)[1:], weight_slopes[1:] * 1e-100], expected)
    assert not slopes[0].any()
    assert weight_slopes[0] == 0
    weights[1] = -0.01
    assert entropy(x * lengths, weights).isnan()


def test_a_large_order_does_not_underflow(solver):
    for found in (
        run(SPECTRAL_SUM, torch.eye(16) / 16, "renyi", 500.0),
        run(ENTANGLEMENT_ENTROPY, torch.eye(16), None, "renyi", 500.0),
    ):
        assert found.item() == pytest.approx(math.log(16))


@pytest.mark.parametrize("record", [EIGENVALUES, MATRIX_LOG], ids=lambda record: record.name)
def test_real_matrices_stay_real(solver, record):
    def function(x):
        matrices = x @ x.mH
        found = run(record, matrices, *spectrum_of(matrices)[:2])
        return found.sort().values if record is EIGENVALUES else found

    x = torch.randn(2, 4, 7, dtype=torch.float64, requires_grad=True)
    assert function(x).dtype == function(x.float()).dtype == torch.float64
    torch.testing.assert_close(function(x), function(x.cdouble()).real)
    assert gradcheck(function, x, fast_mode=True)
