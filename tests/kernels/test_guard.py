"""The check of values in one launch. The interpreter raises at once, where a GPU would fail later."""

import dataclasses

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from qlayers.backends import KernelFailure
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch

pytestmark = pytest.mark.skipif(not launch.INTERPRETED, reason="tests/gpu checks it on a GPU")


@pytest.mark.parametrize(
    ("good", "bad", "limit"), [(-0.0, -1e-30, None), (torch.nan, -1.0, None), (4, 5, 5), (0, -1, 5), (0, 2**32, 5)]
)
def test_only_a_bad_value_that_counts_fails(good, bad, limit, monkeypatch):
    monkeypatch.setattr(interpreter_builder, "options", dataclasses.replace(interpreter_builder.options, debug=True))
    values = torch.tensor([good] * 1500 + [bad])
    backend.forbid_outside(values, torch.arange(1501) < 1500, limit, "no good")
    with pytest.raises(KernelFailure, match="no good"):
        backend.forbid_outside(values, None, limit, "no good")
