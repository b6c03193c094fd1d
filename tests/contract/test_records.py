"""Every operation's record, on every back end. A new record is tested here as soon as it is registered."""

import pytest
import torch

from qlayers.runtime import self_check
from qlayers.runtime.record import OPERATIONS
from tests.records import DIFFERENTIABLE, VARIANTS, check, make


@pytest.mark.parametrize(("name", "options"), [x for x in VARIANTS if x[0] in DIFFERENTIABLE], ids=str)
@pytest.mark.parametrize("sizes", [(3, 5, 7, 4), (0, 3, 4, 2)], ids=str)
def test_matches_its_formula(device, name, options, sizes):
    check(*make(name, *sizes, **dict(zip(OPERATIONS[name].options, options, strict=True))), device=device)


@pytest.mark.parametrize("name", OPERATIONS)
def test_passes_its_self_check(device, name):
    assert self_check.examine(OPERATIONS[name], torch.device(device))[1] < 1e-5


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if "kets" in OPERATIONS[name].operands])
@pytest.mark.parametrize("sizes", [(3, 5, 7, 4), (2, 3, 37, 2), (2, 19, 35, 21)], ids=str)
def test_real_kets(device, name, sizes):
    record, (kets, *others), options = make(name, *sizes)
    check(record, [kets.real.contiguous(), *others], options, device=device)
