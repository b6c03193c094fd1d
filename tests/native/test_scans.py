"""The scans at sizes that cross the boundaries of their vectors, sums and threads, with symbols that never occur."""

import pytest
import torch

from qlayers.ops.sequence.channel_scan import CHANNEL_SCAN
from qlayers.ops.sequence.hmm_filter import HMM_FILTER
from qlayers.ops.sequence.ket_filter import KET_FILTER
from qlayers.runtime.programs import run
from tests.contract.harness import agree
from tests.native.shapes import threads
from tests.records import joined, real_dtypes

# B, T, D, K, A
SIZES = [
    (1, 2, 83, 1, 2),
    (2, 420, 3, 2, 1),
    (7, 5, 17, 3, 50),
    (5, 1, 31, 5, 2),
    (3, 4, 1, 1, 3),
    (2, 3, 5, 0, 2),
    (1, 3, 43, 8, 1),
    (1, 2, 130, 1, 1),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("record", [CHANNEL_SCAN, HMM_FILTER, KET_FILTER], ids=lambda record: record.name)
@pytest.mark.parametrize("real", [False, True], ids=["complex", "real"])
def test_against_the_formula_and_bit_for_bit(level, real, record, sizes):
    sizes = dict(zip(("batch", "tokens", "dim", "branches", "symbols"), sizes, strict=True))
    operands = record.sample(sizes, (), real_dtypes(record, ()) if real else None)
    with threads(3):
        found = agree(lambda *xs: joined(run(record, *xs)), lambda *xs: joined(record.formula(*xs)), *operands)
        torch.manual_seed(0)
        leaves = [x.requires_grad_() for x in operands if x.is_floating_point() or x.is_complex()]
        result = joined(run(record, *operands))
        assert all(map(torch.equal, torch.autograd.grad(result, leaves, torch.randn_like(result)), found[1:]))


@pytest.mark.parametrize("symbol", [-1, 3, 2**62, -(2**63)])
def test_symbols_are_checked_before_memory_is_touched(symbol):
    start, kraus = torch.eye(2).double(), torch.ones(3, 1, 2, 2, dtype=torch.complex64)
    outcomes = torch.tensor([2, symbol])
    with pytest.raises(IndexError):
        run(HMM_FILTER, kraus, start, outcomes, None)
    assert run(HMM_FILTER, kraus, start, outcomes, outcomes == 2)[0][1] == 0
    with pytest.raises(IndexError):
        run(KET_FILTER, kraus[:, 0], start[0].cdouble(), outcomes, None)
