"""The pooling kernels, at sizes that take several tiles, and on picks and offsets that their checks will refuse."""

import pytest
import torch

from qlayers.kernels.common import chunking
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests import records
from tests.contract.harness import evaluate
from tests.kernels.cases import DEVICE, sample

pytestmark = pytest.mark.usefixtures("backend_triton")

SHAPES = {
    "many short sets": ("pool", "norm", dict(batch=35, tokens=3, rows=40, features=70)),
    "long sets, frequent rows": ("pool", "trace", dict(batch=2, tokens=270, rows=9, features=3)),
    "short and long segments": ("pool_segments", "norm", dict(batch=20, tokens=150, rows=30, features=3)),
    "many positions": ("pool_max", "norm", dict(batch=1, positions=19, windows=2, tokens=2, rows=99, features=70)),
    "tied positions": ("pool_max", "trace", dict(batch=2, positions=19, windows=1, tokens=1, rows=3, features=3)),
    "many tokens": ("measure_max", None, dict(batch=2, tokens=40, dim=3, second_dim=13, operators=35)),
}


@pytest.mark.parametrize(("name", "weighting", "sizes"), SHAPES.values(), ids=SHAPES)
def test_tiling(name, weighting, sizes):
    records.check(*sample(name, weighting, sizes), device=DEVICE)


def test_peak_in_pieces(monkeypatch):
    monkeypatch.setattr(chunking, "SCRATCH_BYTES", 1)
    records.check(*records.make("measure_max", 2, 3, 3, 2), device=DEVICE)


def outcome(record, operands, options):
    torch.manual_seed(0)
    return evaluate(lambda *tensors: run(record, *tensors, *options), operands, device=DEVICE)[0]


@pytest.mark.parametrize("name", ["pool", "pool_segments", "pool_max"])
def test_picks_out_of_range_are_padding(name):
    record, (values, sizes, picks, *rest), options = records.make(name, 2, 5, 3, 4)
    wild = picks.clone()
    wild.view(-1)[:4], picks.view(-1)[:4] = torch.tensor([5, 2**40, -(2**50), 2**32 + 1]), -1
    found, expected = (outcome(record, [values, sizes, x, *rest], options) for x in (wild, picks))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("offsets", [[0, 2**40, 2**41], [-(2**50), -7, 9]], ids=str)
def test_offsets_out_of_range_are_clamped(offsets):
    record, operands, options = records.make("pool_segments", 3, 5, 3, 4)
    wild = torch.tensor(offsets)
    found, expected = (outcome(record, [*operands[:-1], x], options) for x in (wild, wild.clamp(0, 5)))
    assert all(map(torch.equal, found, expected))


def test_a_maximum_keeps_nan():
    record, (values, *rest), options = records.make("pool_max", 1, 1, 3, 1)
    values[0, 0] = torch.nan
    torch.testing.assert_close(
        outcome(record, [values, *rest], options)[0], record.formula(values, *rest, *options), equal_nan=True
    )


@pytest.mark.parametrize(("count", "limit"), [(1, 1), (2500, 3), (2500, 2**50)])
def test_distinct(count, limit):
    ids, mask = torch.randint(-1, limit, (count,), device=DEVICE), torch.rand(count, device=DEVICE) < 0.8
    rows, places, found = run(OPERATIONS["unique_ids"], ids, mask, -1)
    live = mask & (ids >= 0)
    assert rows.tolist() == ids[live].unique().tolist() + [-1] * (count - found)
    assert torch.equal(rows[places[live]], ids[live]) and (places[~live] == -1).all()
