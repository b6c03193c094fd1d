"""The embedding tables: where their phases start, their padding, and the offsets of `nn.EmbeddingBag`."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import LEARNED, Model, make_inputs, step
from tests.records import check, make

TABLES = [ql.ComplexEmbedding, ql.ComplexEmbeddingBag, ql.ComplexEmbeddingMixture, ql.ComplexOrderEmbedding]
POOLING = TABLES[1:3]


def phases_moved(table, optimiser, steps):
    """How far phases move in a net of overlaps, whose loss is the same for the conjugate table."""
    pairs, start = torch.randint(len(table.phase), (2, 6, 5, 1)), table.phase.detach().clone()
    for _ in range(steps):
        optimiser.zero_grad()
        first, second = [table(ids[..., 0]) if type(table) in POOLING else F.mix(table(ids)[:, :, 0]) for ids in pairs]
        (F.overlap(first, second) - torch.linspace(0, 1, 6)).square().sum().backward()
        optimiser.step()
    return (table.phase.detach() - start).abs().max()


@pytest.mark.parametrize("kind", TABLES)
def test_fresh_phases_learn_even_under_sgd(kind):
    table = kind(50, 8)
    assert phases_moved(table, torch.optim.SGD([table.phase], 1.0), 20) > 0.05


@pytest.mark.parametrize("backend", ["native", "reference"], indirect=True)
@pytest.mark.parametrize("kind", TABLES)
def test_the_phases_of_real_vectors_learn(kind, backend):
    table = kind.from_pretrained(torch.randn(50, 8))
    assert phases_moved(table, torch.optim.Adam([table.phase], 1e-2), 30) > 0.05


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64])
def test_pretrained_vectors_keep_their_values_and_torchs_generator(dtype):
    vectors = torch.rand(50, 8).to(dtype)
    state = torch.get_rng_state()
    table = ql.ComplexEmbedding.from_pretrained(vectors, padding_idx=0)
    assert torch.equal(torch.get_rng_state(), state)
    found = table(torch.arange(1, 50))
    assert_close(found, vectors[1:].to(found.dtype), rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert table.phase[1:].count_nonzero() > 0.99 * 49 * 8 and not table.phase[0].any()


@pytest.mark.parametrize("name", LEARNED)
def test_no_parameter_starts_at_a_stationary_point(name):
    """Real inputs and a real reader leave the conjugate model's loss the same, so only a complex start can move."""
    model = Model(name)
    if isinstance(model.head, ql.Measurement):
        nn.init.zeros_(model.head.weight[..., 1])
    step(model, torch.utils._pytree.tree_map(lambda x: x.real.to(x.dtype), make_inputs(name)))
    for key, parameter in model.layer.named_parameters():
        parts = parameter.grad.unbind(-1) if parameter.shape[-1] == 2 else [parameter.grad]
        assert all(part.abs().max() > 1e-5 for part in parts), key


@pytest.mark.parametrize("sizes", [(3, 9, 19, 4), (1, 6, 2100, 2)], ids=str)
@pytest.mark.parametrize("without", [("frequency", "positions"), ("frequency",), ("positions",), ()], ids=str)
def test_a_look_up_with_padding_matches_its_formula(device, without, sizes):
    record, operands, options = make("embedding", *sizes, padding=1, shortest=sizes[2] ** 0.5)
    operands = [None if name in without else x for name, x in zip(record.operands, operands, strict=True)]
    check(record, operands, options, device=device)


@pytest.mark.parametrize("dim", [6, 2100])
@pytest.mark.parametrize("weights", [None, "norm"])
def test_a_bag_never_reads_its_padding_row(device, dim, weights):
    bag, ids = ql.ComplexEmbeddingBag(4, dim, 2, device=device), torch.tensor([[0, 2, 3], [2, 2, 2]], device=device)
    bag.amplitude.data[2] = torch.nan
    found = step(bag, [ids], lambda ids: bag(ids, weights).real)
    bag.padding_idx = None
    assert_close(found, step(bag, [ids], lambda ids: bag(ids, weights, ids != 2).real))


def dense(state):
    return state if torch.is_tensor(state) else state.to_dense()


@pytest.mark.parametrize("offsets", [[0, 3, 3, 9], [0, 2, 7], [0]], ids=str)
@pytest.mark.parametrize("wrap", [lambda layer: layer, ql.freeze], ids=["learning", "frozen"])
@pytest.mark.parametrize("kind", POOLING)
def test_the_last_offset_ends_the_last_set(kind, wrap, offsets):
    vectors, ids, weights = torch.randn(20, 4), torch.randint(20, (9,)), torch.rand(9)
    mask, offsets, end = torch.arange(9) != 1, torch.tensor(offsets), offsets[-1]
    plain, closed = kind.from_pretrained(vectors), wrap(kind.from_pretrained(vectors, include_last_offset=True))
    expected = plain(ids[:end], weights[:end], mask[:end], offsets=offsets[:-1])
    assert_close(dense(closed(ids, weights, mask, offsets=offsets)), dense(expected))
    jagged = torch.nested.nested_tensor([ids[:4], ids[4:]], layout=torch.jagged)
    for sets in (ids.view(3, 3), jagged):  # which have no offsets to close
        assert_close(dense(closed(sets)), dense(plain(sets)))


@pytest.mark.parametrize("offsets", [[], [0, 10], [0, 5, 4], [1, 9]], ids=str)
@pytest.mark.parametrize("kind", POOLING)
def test_a_wrong_last_offset_is_refused(kind, offsets):
    with pytest.raises(ValueError, match="offsets"):
        kind(20, 4, include_last_offset=True)(torch.arange(9), offsets=torch.tensor(offsets, dtype=torch.long))
