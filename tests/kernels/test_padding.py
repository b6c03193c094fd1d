"""Kets that do not count are sorted to the back, and their tiles skip the products."""

import pytest
import torch

from qlayers.kernels.common import sort_padding
from qlayers.kernels.measure import split_fp16_gemm
from tests import records
from tests.kernels.cases import DEVICE, check, make, step

pytestmark = pytest.mark.parametrize("algebra", ["measure_kets"], indirect=True)


@pytest.fixture
def always_compact(monkeypatch):
    monkeypatch.setattr(sort_padding, "WORTHWHILE", 0)


def padded(batch, tokens, share):
    inputs = make("measure_kets", batch, tokens, 5, 3)
    kets, _, mask = inputs.batched
    mask &= torch.rand(mask.shape, device=DEVICE) < share
    mask[:, -3:] = True  # with fewer, the gradient of the weights often nearly cancels
    mask[1] = False
    kets[~mask], kets[-1] = torch.nan, 0
    return inputs


@pytest.mark.parametrize(("batch", "tokens", "share"), [(4, 150, 0.6), (30, 9, 0.3), (60, 5, 0.5), (4, 9, 0.0)])
def test_sorted_kets(algebra, always_compact, batch, tokens, share):
    check(algebra, padded(batch, tokens, share))


@pytest.mark.parametrize("name", ["measure_product", "measure_max"])
def test_sorted_products(algebra, always_compact, backend_triton, name):
    record, (first, *others), options = records.make(name, 5, 3, 4, 2)
    first[::2] = 0
    records.check(record, [first, *others], options, device=DEVICE)


@pytest.mark.parametrize(("batch", "tokens"), [(700, 3), (2, 1024), (1, 1)])
def test_the_order(algebra, always_compact, batch, tokens):
    norms = (torch.rand(batch * tokens, device=DEVICE) < 0.5).float()
    table, slots = sort_padding.compact(norms, batch, tokens, 1)
    order, counts = table.view(torch.int32).split([slots, batch + 2])
    assert order.tolist() == norms.nonzero()[:, 0].tolist() + (1 - norms).nonzero()[:, 0].tolist()[::-1]
    assert counts.tolist() == [norms.sum(), 0, *norms.view(batch, tokens).sum(1).cumsum(0).tolist()]


@pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter can count products")
def test_products_follow_the_tokens_that_count(algebra, always_compact, monkeypatch):
    made, product = [], split_fp16_gemm.product
    monkeypatch.setattr(split_fp16_gemm, "product", lambda *operands: made.append(1) or product(*operands))
    step(algebra, padded(8, 64, 0.1), torch.ones_like)
    assert len(made) == 3  # one tile of each product; all 512 kets would take sixteen
