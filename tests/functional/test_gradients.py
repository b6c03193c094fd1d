"""First and second derivatives against finite differences, and finite gradients at degenerate states."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import evaluate, hermitian, kets, ragged_mask
from tests.contract.kinds import BATCH, DIM, dense
from tests.contract.test_toolbox import FUNCTIONS, VARIANTS, composed
from tests.functional.test_tracing import IN_TURN


def check_derivatives(function, *inputs):
    def widened(x):
        return (
            x.to(torch.promote_types(x.dtype, torch.float64)).requires_grad_()
            if x.is_floating_point() or x.is_complex()
            else x
        )

    inputs = [widened(x) for x in inputs]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


def tokens():
    return torch.rand(2, 3) + 0.1, ragged_mask(2, 3)


OTHERS = {
    "unit": (F.unit, lambda: [kets(2, 3)]),
    "real unit": (F.unit, lambda: [torch.randn(2, 3)]),
    "polar": (F.polar, lambda: [torch.tensor([0.0, -1.0, 2.0]), torch.randn(2, 3)]),
    "superpose": (F.superpose, lambda: [torch.randn(2, 3, 4), torch.randn(2, 3, 4), *tokens()]),
    "superpose by norm": (lambda x, mask: F.superpose(x, None, "norm", mask), lambda: [kets(2, 3, 4), tokens()[1]]),
    "mix": (lambda *xs: F.mix(*xs).to_dense(), lambda: [kets(2, 3, 4), *tokens()]),
    "measure a mixture": (lambda v, *xs: F.measure(F.mix(*xs), v), lambda: [kets(5, 4), kets(2, 3, 4), *tokens()]),
    "measure a matrix": (
        lambda rho, v: F.measure(ql.DensityMatrix.from_dense(rho), v),
        lambda: [hermitian(2, 3), kets(4, 3)],
    ),
    "measure a pair": (lambda x, y, v: F.measure(F.tensor_product(x, y), v), lambda: [kets(2), kets(2, 3), kets(4, 6)]),
    "lindblad_step": (
        lambda *xs: dense(F.lindblad_step(*xs, 0.5, 2)),
        lambda: [kets(2, 3), kets(3, 3), kets(2, 3, 3)],
    ),
    "interfere": (F.interfere, lambda: [torch.rand(2, 3) + 0.1, torch.rand(3) + 0.1, *torch.randn(3, 3)]),
    "masked_softmax": (F.masked_softmax, tokens),
    "masked_max": (F.masked_max, lambda: [torch.randn(2, 3, 4), tokens()[1]]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_derivatives(name):
    function, make = OTHERS[name]
    check_derivatives(function, *make())


@pytest.mark.parametrize(("kind", "function"), IN_TURN)
def test_derivatives_on_states(kind, function):
    call, _, *inputs = composed(kind, function)
    check_derivatives(call, *inputs)


BASIS = torch.eye(DIM, dtype=torch.complex64)
DEGENERATE = {
    "zero ket": (lambda x: x, 0 * BASIS[0]),
    "basis ket": (lambda x: x, BASIS[0]),
    "zero factor": (lambda x: F.tensor_product(x[..., :2], x[..., 3:]), BASIS[0]),
    "closed gate": (lambda x: F.entangle(x[..., :2], x[..., :3], 1 - x[0, 0].view(2, 3)), BASIS[0]),
    "one ket twice": (F.mix, BASIS[[0, 0]]),
    "maximally mixed": (lambda x: F.mix(x, "norm"), BASIS),
    "empty windows": (lambda x: F.mix(x, "norm", window=2), 0 * BASIS[0]),
    "no tokens": (F.mix, BASIS[:0]),
    "dense zero": (ql.DensityMatrix.from_dense, 0 * BASIS),
    "dense pure": (ql.DensityMatrix.from_dense, BASIS[0].diag()),
    "dense maximally mixed": (ql.DensityMatrix.from_dense, BASIS / DIM),
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_gradients_are_finite_at_degenerate_states(name):
    build, tensor = DEGENERATE[name]
    tensor = tensor.expand(*BATCH, *tensor.shape)
    for function, (call, _, make) in (FUNCTIONS | VARIANTS).items():
        results, _ = evaluate(lambda x, *rest, call=call: call(build(x), *rest), [tensor, *make()])
        assert all(x.isfinite().all() for x in results), function


def test_gradients_of_interference_at_zero():
    zero, half = torch.zeros(2), torch.full((2,), 0.5)
    (_, first, second), upstream = evaluate(lambda p, q: F.interfere(p, q, 1.0, normalize=False), [zero, half])
    torch.testing.assert_close((first, second), (upstream / 2, upstream / 2))
    assert not any(x.any() for x in evaluate(lambda p, q: F.interfere(p, q, 1.0), [zero, zero])[0])
