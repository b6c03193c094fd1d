"""The spectral functions under second derivatives, torch.func, tracing and `use_backend`."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.flop_counter import FlopCounterMode

import qlayers as ql
from qlayers import functional as F
from qlayers.runtime.autograd import run
from qlayers.runtime.library import OPERATIONS
from tests.contract.harness import kets
from tests.spectra.test_jacobi import SUMS, calls


def gram(x):
    return ql.DensityMatrix.from_dense(x.mT @ x.conj() / 8)


# Each reads kets [..., 4, 5] and takes another route.
ROUTES = {
    "entanglement": lambda x: F.entanglement_entropy(x.flatten(-2), (4, 5)),
    "entropy of few kets": lambda x: F.entropy(F.mix(x, "norm")),
    "entropy of many kets": lambda x: F.entropy(F.mix(x[..., :3])),
    "entropy of a singular matrix": lambda x: F.entropy(gram(x)),
    "fidelity of mixtures": lambda x: F.fidelity(F.mix(x[..., :2, :]), F.mix(x[..., 1:, :])),
    "fidelity of singular matrices": lambda x: F.fidelity(gram(x[..., :2, :]), gram(x[..., 1:, :])),
    "distance in the span": lambda x: F.trace_distance(F.mix(x[..., :2, :]), F.mix(x[..., 2:, :])),
    "distance of matrices": lambda x: F.trace_distance(gram(x[..., :2, :3]), gram(x[..., 2:, :3])),
}


def everything(pairs):
    return torch.stack([route(torch.view_as_complex(pairs)) for route in ROUTES.values()], -1)


def with_gradient(function, x):
    x = x.detach().requires_grad_()
    found = function(x)
    return found, torch.autograd.grad(found.square().sum(), x)[0]


class Everything(torch.nn.Module):
    def forward(self, pairs):
        return everything(pairs)


@pytest.mark.parametrize("route", ROUTES)
def test_derivatives_match_differences(route):
    x = kets(4, 5).cdouble().requires_grad_()
    assert gradcheck(ROUTES[route], x, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(ROUTES[route], x, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("route", list(ROUTES)[:2])
def test_second_derivatives_are_right_where_all_eigenvalues_meet(route):
    assert gradgradcheck(ROUTES[route], torch.eye(4, 5).cdouble().requires_grad_(), fast_mode=True)


def test_a_third_derivative_is_not_quietly_wrong():
    x, direction = kets(2, 4, 5)
    along = torch.func.grad(torch.func.grad(lambda t: ROUTES["entanglement"](x + t * direction)))
    assert along(torch.tensor(0.0)).isfinite()
    assert torch.func.grad(along)(torch.tensor(0.0)).isnan()


def test_per_sample_gradients():
    x = torch.randn(3, 4, 5, 2)
    gradients = torch.vmap(torch.func.grad(lambda row: everything(row).square().sum()))(x)
    torch.testing.assert_close((torch.vmap(everything)(x), gradients), with_gradient(everything, x))


def test_compile_takes_one_graph():
    x = torch.randn(3, 4, 5, 2)
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, x), with_gradient(everything, x))


def test_an_export_for_inference_takes_any_batch_and_still_trains():
    batch = torch.export.Dim("batch")
    program = torch.export.export(Everything(), (torch.randn(3, 4, 5, 2),), dynamic_shapes=[{0: batch}])
    x = torch.randn(7, 4, 5, 2)
    torch.testing.assert_close(with_gradient(program.module(), x), with_gradient(everything, x))


def test_use_backend_picks_the_solver():
    x = torch.randn(4, 5, 2)
    with ql.use_backend("reference"):
        expected = with_gradient(everything, x)
        assert {step.backend for step in ql.explain(everything, x)} == {"reference"}
    torch.testing.assert_close(with_gradient(everything, x), expected)
    solved = [step.backend for step in ql.explain(everything, x) if step.operation in (*SUMS, "eigh")]
    assert len(solved) >= len(ROUTES)
    assert set(solved) == {"native"}


def test_with_no_extension_torch_solves_unless_native_is_forced(lose_extension):
    x = torch.randn(3, 4, 5, 2)
    expected = with_gradient(everything, x)
    lose_extension()
    with pytest.warns(RuntimeWarning, match="not built"):
        torch.testing.assert_close(with_gradient(everything, x), expected)
    for kind in SUMS:
        matrix, *rest = calls(kind, 4, torch.complex64)[0]

        def sum_of(x, kind=kind, rest=rest):
            return run(OPERATIONS[kind], x, *rest)

        with FlopCounterMode(display=False):  # any dispatch mode
            found = with_gradient(sum_of, matrix)
        torch.testing.assert_close(found, with_gradient(sum_of, matrix))
    with ql.use_backend("native"), pytest.raises(RuntimeError, match="not built"):
        everything(x)
