"""The checks of values in one launch each. The interpreter raises at once, where a GPU would fail later."""

import dataclasses

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from qlayers.backends import KernelFailure
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch, range_check

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="tests/gpu checks it on a GPU")


@pytest.fixture(autouse=True)
def asserting(monkeypatch):
    monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(interpreter_builder.options, debug=True))


@pytest.mark.parametrize(
    ("good", "bad", "limit"), [(-0.0, -1e-30, None), (torch.nan, -1.0, None), (4, 5, 5), (0, -1, 5), (0, 2**32, 5)]
)
def test_only_a_bad_value_that_counts_fails(good, bad, limit):
    values = torch.tensor([good] * 1500 + [bad])
    backend.forbid_outside(values, torch.arange(1501) < 1500, limit, "no good")
    with pytest.raises(KernelFailure, match="no good"):
        backend.forbid_outside(values, None, limit, "no good")


@pytest.mark.parametrize(("place", "bad"), [(0, 1), (0, -1), (256, 100), (299, 151)])
def test_offsets_must_cut_the_tokens_into_sets(place, bad):
    offsets = torch.arange(300) // 2
    range_check.forbid_bad_offsets(offsets, 149, "no good")
    offsets[place] = bad
    with pytest.raises(KernelFailure, match="no good"):
        range_check.forbid_bad_offsets(offsets, 150, "no good")


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.float16], ids=str)
@pytest.mark.parametrize(("entry", "change"), [((-1, -1), 0.1), ((-1, -2), 0.1), ((0, 1), torch.nan)])
def test_square_kets_pass_unless_all_are_density_matrices(dtype, entry, change):
    factors = torch.randn(2, 17, 17, dtype=torch.promote_types(dtype, torch.float32))
    matrices = (factors @ factors.mH / factors.norm(dim=(1, 2), keepdim=True) ** 2).to(dtype)
    with pytest.raises(KernelFailure, match="no good"):
        range_check.forbid_density_matrices(matrices, 2**-7, 1e-4, "no good")
    matrices[-1][entry] += change
    range_check.forbid_density_matrices(matrices, 2**-7, 1e-4, "no good")
