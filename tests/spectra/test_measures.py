"""Eigenvalues, relative entropy, correlations and the Bures distance, against QuTiP and finite differences."""

import math

import numpy
import pytest
import qutip
import torch
from torch.autograd import gradcheck, gradgradcheck

import qlayers as ql
from qlayers import functional as F
from tests.contract import kinds
from tests.contract.harness import evaluate, kets
from tests.spectra.test_functions import BELL, DEGENERATE, KINDS, assert_close, dense, qobjs
from tests.spectra.test_transforms import gram, with_gradient

held = ql.DensityMatrix.from_state


@pytest.mark.filterwarnings("ignore:Matrix is singular")
@pytest.mark.parametrize("kind", KINDS)
def test_values_agree_with_qutip(kind):
    a = KINDS[kind]()
    states = [qutip.Qobj(rho.full(), dims=[[2, 3]] * 2) for rho in qobjs(a)]
    assert_close(F.eigenvalues(held(a)), numpy.array([rho.eigenenergies() for rho in states]))
    assert_close(F.mutual_information(a, (2, 3)), [qutip.entropy_mutual(rho, 0, 1) for rho in states], 3e-6)
    assert_close(F.negativity(a, (2, 3)), [qutip.negativity(rho, 0, "eigenvalues") for rho in states])
    for other in ("ket", "few kets", "many kets", "dense", "dense of rank two"):
        b = KINDS[other]()
        pairs = list(zip(qobjs(a), qobjs(b), strict=True))
        assert_close(F.bures_distance(a, b), [qutip.bures_dist(*pair) for pair in pairs], 2e-6)
        assert_close(F.relative_entropy(a, b), [qutip.entropy_relative(*pair) for pair in pairs], 1e-5)
    assert_close(F.bures_distance(a, a), [0, 0], 0)
    assert_close(F.relative_entropy(a, a), [0, 0])


def test_textbook_values(solver):
    werner = 0.5 * F.mix(BELL[None]) + 0.5 * F.mix(torch.eye(4))
    assert_close(F.eigenvalues(werner), [1 / 8, 1 / 8, 1 / 8, 5 / 8])
    assert_close(F.eigenvalues(held(torch.eye(4)[0]) - 2 * held(torch.eye(4)[1])), [-2, 0, 0, 1])
    assert_close(F.negativity(werner, (2, 2)), 1 / 8)
    assert_close(F.negativity(torch.eye(20, 30).flatten(), (20, 30)), 9.5)
    assert_close(F.relative_entropy(BELL, werner), math.log(8 / 5))
    assert_close(F.relative_entropy(0.5 * werner, werner), 0.5 * math.log(0.5))
    assert_close(F.relative_entropy(werner, 0 * werner), math.inf)
    assert_close(F.relative_entropy(dense(torch.tensor([1, 1e-7]).diag()), torch.tensor([1.0, 0.0])), math.inf)


def test_a_state_inside_a_singular_support_has_a_finite_relative_entropy(solver):
    rows, weights = kets(40, 3, 12), torch.rand(40, 3) + 0.1
    span = torch.linalg.qr(rows.mT.cdouble()).Q.conj()
    inside, sigma = F.mix(kets(40, 2, 3) @ rows), F.mix(rows, weights)
    small = [dense((span.mT @ x.to_dense().cdouble() @ span.conj()).cfloat()) for x in (inside, sigma)]
    for a in (inside, dense(inside.to_dense())):
        for b in (sigma, dense(sigma.to_dense())):
            assert_close(F.relative_entropy(a, b), F.relative_entropy(*small), 2e-5)
            assert F.relative_entropy(b, a).isinf().all()


def test_rounding_leaves_no_range():
    x, y = kets(200, 3, 2), kets(200, 4, 3)
    separate, pure = F.tensor_product(F.mix(x), F.mix(y)), F.mix(kets(200, 1, 6).expand(-1, 3, -1))
    for as_state in (lambda rho: rho, lambda rho: dense(rho.to_dense())):
        state, values = as_state(separate), F.eigenvalues(as_state(pure))
        assert values.min() == 0 and values.max() == 1
        for found in (
            F.mutual_information(state, (2, 3)),
            F.negativity(state, (2, 3)),
            F.relative_entropy(state, separate),
        ):
            assert found.min() >= 0 and found.max() < 1e-5
        assert not F.bures_distance(as_state(pure), as_state(pure)).any()
    assert F.negativity(torch.linalg.qr(kets(200, 3, 3)).Q.flatten(1), (3, 3)).max() == 1


def test_the_bures_distance_of_close_states_keeps_its_digits():
    angles = torch.tensor([1e-2, 1e-4, 1e-5])
    found = F.bures_distance(torch.tensor([1.0, 0.0]), torch.stack([angles.cos(), angles.sin()], -1))
    torch.testing.assert_close(found, angles, rtol=1e-4, atol=0)


WEIGHTS = torch.tensor([0.1, 0.2, 0.3, 0.4])
# Each reads kets [..., 4, 6] and takes another route.
ROUTES = {
    "eigenvalues of few kets": lambda x: F.eigenvalues(F.mix(x, "norm")).cumsum(-1).sum(-1),
    "eigenvalues of a matrix": lambda x: F.eigenvalues(gram(x[..., :3])).cumsum(-1).sum(-1),
    "relative entropy": lambda x: F.relative_entropy(gram(x[..., :2, 3:]), gram(x[..., :3])),
    "relative entropy in a support": lambda x: F.relative_entropy(F.mix(x[..., :2, :]), F.mix(x, WEIGHTS)),
    "relative entropy in the span": lambda x: F.relative_entropy(F.mix(x[..., :2, :]), F.mix(x[..., :3, :], "norm")),
    "mutual information": lambda x: F.mutual_information(F.mix(x), (2, 3)),
    "negativity of kets": lambda x: F.negativity(x, (2, 3)).sum(-1),
    "negativity of a mixture": lambda x: F.negativity(F.mix(x[..., :2, :]), (2, 3)),
    "distance of mixtures": lambda x: F.bures_distance(F.mix(x[..., :2, :]), F.mix(x[..., 1:, :])),
    "distance of matrices": lambda x: F.bures_distance(0.1 * gram(x[..., :3]), 0.1 * gram(x[..., 3:])),
}


def everything(pairs):
    return torch.stack([route(torch.view_as_complex(pairs)) for route in ROUTES.values()], -1)


@pytest.mark.parametrize("route", ROUTES)
def test_derivatives_match_differences(route):
    x = kets(4, 6).cdouble().requires_grad_()
    assert gradcheck(ROUTES[route], x, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ROUTES[route], x, fast_mode=True, check_fwd_over_rev=True)


def test_derivatives_are_right_where_eigenvalues_meet():
    x, even = kets(3, 4).cdouble(), torch.eye(4).cdouble().requires_grad_()
    for function in (
        lambda y: F.relative_entropy(F.mix(x), gram(y)),
        lambda y: F.relative_entropy(gram(y), gram(y.mT)),
    ):
        assert gradcheck(function, even, fast_mode=True) and gradgradcheck(function, even, fast_mode=True)
    assert gradcheck(lambda y: F.eigenvalues(gram(y)).exp().sum(), even)
    assert gradcheck(lambda y: F.mutual_information(F.mix(y), (2, 2)), even, fast_mode=True)


@pytest.mark.parametrize("case", DEGENERATE)
def test_two_derivatives_are_finite_at_degenerate_states(case):
    x, weights = DEGENERATE[case]().to(torch.complex64).requires_grad_(), torch.tensor([1.0, 1, 0]).requires_grad_()
    results, equal = [F.negativity(x[0], (2, 2))], []
    for state in (F.mix(x[:1]), F.mix(x[:3], weights), F.mix(x), dense(F.mix(x).to_dense())):
        results += [F.eigenvalues(state)[-1], F.mutual_information(state, (2, 2)), F.negativity(state, (2, 2))]
        results += [F.bures_distance(state, torch.eye(4)[3]), F.relative_entropy(state, dense(torch.eye(4) / 4))]
        equal += [F.bures_distance(state, state.detach()), F.relative_entropy(state, state.detach())]
        equal += [F.relative_entropy(state.detach(), state)]
    assert torch.autograd.grad(sum(equal), x, retain_graph=True)[0].abs().max() < 1e-4
    total = sum(results + equal)
    plain = torch.autograd.grad(total, (x, weights), retain_graph=True)
    first = torch.autograd.grad(total, (x, weights), create_graph=True)
    second = torch.autograd.grad((first[0] * kets(4, 4)).real.sum(), (x, weights))
    assert all(tensor.isfinite().all() for tensor in (total, *plain, *first, *second))
    assert plain[0].abs().max() < 1e3


def measures(rho, other):
    found = F.relative_entropy(rho, other), F.bures_distance(other, rho), F.eigenvalues(rho)[..., -1]
    return torch.stack([*found, F.mutual_information(rho, (2, 3)), F.negativity(rho, (2, 3))], -1)


@pytest.mark.parametrize("kind", [kind for kind in kinds.KINDS if kind not in ("difference", "product")])
def test_every_kind_of_state_agrees_with_its_matrix(kind):
    build, textbook, make = kinds.KINDS[kind]
    inputs, other = make(), F.mix(kets(9, kinds.DIM))
    found, upstream = evaluate(lambda *xs: measures(held(build(*xs)), other), inputs)
    doubles = [
        x.to(torch.promote_types(x.dtype, torch.float64)) if x.dtype.is_signed and x.dtype != torch.int64 else x
        for x in inputs
    ]
    expected, _ = evaluate(lambda *xs: measures(dense(textbook(*xs)), other.to(torch.float64)), doubles, upstream)
    # Where a state is a product, its negativity has a kink.
    count = 1 if "products" in kind else len(found)
    torch.testing.assert_close(found[:count], expected[:count], check_dtype=False, rtol=1e-4, atol=1e-4)


def test_nan_stays_in_its_row_and_under_its_mask():
    x = kets(3, 3, 6)
    x[0, 1, 2] = x[1, 2, 0] = torch.nan
    rho = F.mix(x.requires_grad_(), mask=torch.tensor([1, 1, 0]))
    for state in (rho, dense(rho.to_dense())):
        found = torch.cat([measures(state, F.mix(kets(9, 6))), F.relative_entropy(state.detach(), state)[:, None]], 1)
        assert found[0].isnan().all()
        assert torch.autograd.grad(found[1:].sum(), x, retain_graph=True)[0][1:].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 2, 6), (3, 0, 6), (3, 2, 6)])
def test_nothing_to_mix_gives_zero(solver, shape):
    rho = F.mix(torch.zeros(shape))
    for state in (rho, dense(rho.to_dense())):
        assert_close(measures(state, rho), torch.zeros(shape[0], 5), 0)


def test_per_sample_gradients():
    x = torch.randn(3, 4, 6, 2)
    expected = with_gradient(everything, x)
    gradients = torch.vmap(torch.func.grad(lambda row: everything(row).square().sum()))(x)
    torch.testing.assert_close((torch.vmap(everything)(x), gradients), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: F.eigenvalues(torch.eye(2)), TypeError, "from_dense"),
        (lambda: F.relative_entropy(kets(2), torch.eye(2) / 2), ValueError, "from_dense"),
        (lambda: F.relative_entropy(kets(2), kets(3)), ValueError, "dimension"),
        (lambda: F.bures_distance(kets(2, 4), kets(3, 4)), ValueError, "broadcast"),
        (lambda: F.mutual_information(F.mix(kets(2, 8)), (2, 2, 2)), ValueError, "dims"),
        (lambda: F.negativity(F.mix(kets(2, 4))), ValueError, "dims"),
        (lambda: F.negativity(kets(6), (2, 2)), ValueError, "dims"),
    ],
)
def test_mistakes_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_autocast_hides_no_negative_mutual_information():
    """A product state of trace t has −t ln t."""
    rho = 1.2 * F.mix(torch.eye(4)[:1])
    with torch.autocast("cpu", torch.bfloat16):
        assert F.mutual_information(rho, (2, 2)).item() == pytest.approx(-1.2 * math.log(1.2), abs=1e-2)
