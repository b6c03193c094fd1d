"""Every operation's record, on every back end. A new record is tested here as soon as it is registered."""

import pytest
import torch

from qlayers.ops.formulas import unit
from qlayers.runtime import self_check
from qlayers.runtime.record import OPERATIONS
from tests.records import DIFFERENTIABLE, REAL, VARIANTS, check, make


@pytest.mark.parametrize(("name", "options"), [x for x in VARIANTS if x[0] in DIFFERENTIABLE], ids=str)
@pytest.mark.parametrize("sizes", [(3, 5, 7, 4), (0, 3, 4, 2)], ids=str)
def test_matches_its_formula(device, name, options, sizes):
    check(*make(name, *sizes, **dict(zip(OPERATIONS[name].options, options, strict=True))), device=device)


@pytest.mark.parametrize("name", OPERATIONS)
def test_passes_its_self_check(backend, device, name, monkeypatch):
    if (backend, device) == ("triton", "cpu"):  # the interpreter's time goes by the number of steps
        monkeypatch.setitem(self_check._LENGTHS, "tokens", 5)
        monkeypatch.setitem(self_check._DIMS, "dim", 6)
    assert self_check.examine(OPERATIONS[name], torch.device(device))[1] < 1e-5


@pytest.mark.parametrize(
    "name", [name for name in DIFFERENTIABLE if "kets" in OPERATIONS[name].operands and name != "measure_sites"]
)
@pytest.mark.parametrize("sizes", [(3, 5, 7, 4), (2, 3, 37, 2), (2, 19, 35, 21)], ids=str)
def test_real_kets(device, name, sizes):
    record, (kets, *others), options = make(name, *sizes)
    check(record, [kets.real.contiguous(), *others], options, device=device)


@pytest.mark.parametrize("name", REAL)
def test_real_operands(device, name):
    check(*make(name, 3, 5, 7, 4, "norm", real=True), device=device)


@pytest.mark.parametrize("name", ["measure_kets", "measure_kets_via_matrix"])
def test_no_kernel_takes_real_vectors_for_complex_kets(name):
    assert not OPERATIONS[name].has_kernels_for([torch.complex64, None, None, torch.float32])


@pytest.mark.parametrize(
    "name",
    ["measure_kets", "measure_kets_via_matrix", "mixture_matrix", "mixture_overlap", "mixture_product_diagonal"],
)
def test_given_weights_of_any_sign_are_the_coefficients(device, name):
    record, operands, options = make(name, 3, 5, 7, 4, "given")
    named = dict(zip(record.operands, operands, strict=True))
    for weights in {"weights", "other_weights"} & set(named):
        named[weights] *= torch.tensor([3.0, -2.0]).repeat(3)[: named[weights].shape[-1]]
    found = check(record, operands, options, device=device)[0]
    units = [unit(x) if key in ("kets", "first", "second") else x for key, x in named.items()]
    torch.testing.assert_close(found, record.formula(*units, "length", *options[1:]))
