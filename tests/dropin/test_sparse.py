"""Tables with `sparse=True`."""

import copy

import pytest
import torch
from torch import nn

import qlayers as ql
from tests.dropin.cases import CASES, D, Model, assert_close, loss_of, make_inputs, step

pytestmark = pytest.mark.parametrize("name", ["embedding", "bag", "order"])


def sparse_twin(model):
    twin = copy.deepcopy(model)
    twin.layer.sparse = True
    return twin


def dense(results):
    return [x.to_dense() for x in results]


@pytest.mark.parametrize("padding_idx", [None, 0, 5])
@pytest.mark.parametrize("sizes", [(3, 7), (0, 7)])
def test_gradients_are_the_dense_ones(name, model, kernels, padding_idx, sizes):
    model.layer.padding_idx, inputs = padding_idx, make_inputs(name, *sizes)
    expected, passes, twin = step(model, inputs), kernels.taken(), sparse_twin(model)
    assert_close(dense(step(twin, inputs)), expected)
    assert kernels.taken() == passes
    assert all(table.grad.is_sparse for table in twin.layer.parameters())


def test_sparse_adam_moves_only_the_rows_that_count(name):
    bag = name == "bag"
    layer = CASES[name][0](9, D, None if bag else 3, sparse=True)
    model, optimiser = nn.Sequential(layer, ql.Measurement(D, 4)), torch.optim.SparseAdam(layer.parameters())

    def moved_rows(*inputs):
        before = layer.amplitude.detach().clone()
        optimiser.zero_grad()
        loss_of(model[1](layer(*inputs))).backward()
        optimiser.step()
        return (layer.amplitude != before).any(1).nonzero().flatten().tolist()

    assert moved_rows(torch.tensor([0, 1, 8])) == [0, 1, 8]
    masked = (torch.tensor([2, -100, 4, 8]), None, torch.tensor([1, 0, 1, 0]))
    assert moved_rows(*masked if bag else [torch.tensor([2, 3, 4])]) == [2, 4]


def test_tracers_and_vmap(name, inputs):
    model = Model(name)
    twin, expected = sparse_twin(model), step(model, inputs)
    assert_close(torch.vmap(twin)(*inputs), expected[0])
    assert_close(torch.export.export(twin, inputs).module()(*inputs), expected[0])
    torch.compiler.reset()
    assert_close(dense(step(twin, inputs, torch.compile(twin, backend="aot_eager", fullgraph=True))), expected)
