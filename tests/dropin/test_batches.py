"""Sets, shared kets and `max_over` under torch's machinery."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import D, G, V, assert_close, ids, kets, loss_of, step, weights_and_mask
from tests.dropin.test_compile import compiled_once, fresh_compiler  # noqa: F401


class Batches(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        self.words = ql.ComplexEmbeddingMixture(V, D, 0, sparse=sparse)
        self.windows = ql.ComplexEmbeddingMixture(V, D, 0, window=(1, 3), sparse=sparse)
        self.bag, self.head = ql.ComplexEmbeddingBag(V, D, 0, sparse=sparse), ql.Measurement(D, G)

    def forward(self, words, x, weights, mask, flat, offsets):
        sets = self.words(flat, "norm", offsets=offsets)
        return (
            self.head(self.windows(words, "norm"), max_over=mask).sum(1)
            + self.head(x, max_over=mask)
            + self.head(F.mix(x[:1], weights, mask))
            + self.head(F.mix(x.real, mask=mask))
            + self.head(sets)
            + F.purity(sets)[:, None]
            + self.head(self.bag(flat, offsets=offsets))
        )


def make_inputs(batch, length, count):
    offsets = torch.randint(count, (batch,)).sort().values * (torch.arange(batch) > 0)
    return ids(batch, length), kets(batch, length, D), *weights_and_mask(batch, length), ids(1, count)[0], offsets


def test_one_graph_serves_every_size():
    model = Batches()
    fast = compiled_once(model)
    for sizes in [(3, 7, 17), (5, 12, 41), (2, 19, 13)]:
        inputs = make_inputs(*sizes)
        assert_close(step(model, inputs, fast), step(model, inputs))


def test_export():
    model, tokens = Batches(), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    shapes = [tokens] * 4 + [{0: Dim.DYNAMIC}] * 2
    program = torch.export.export(model, make_inputs(3, 7, 17), dynamic_shapes=shapes).module()
    for sizes in [(5, 12, 41), (2, 3, 4)]:
        inputs = make_inputs(*sizes)
        assert_close(program(*inputs), model(*inputs))


def test_torch_func_and_second_derivatives():
    model, (words, x, weights, *rest) = Batches().double(), make_inputs(3, 7, 17)

    def loss(weights, parameters):
        return loss_of(torch.func.functional_call(model, parameters, (words, x.cdouble(), weights, *rest)))

    parameters, weights = dict(model.named_parameters()), weights.double().requires_grad_()
    expected = torch.autograd.grad(loss(weights, parameters), list(parameters.values()))
    found = torch.vmap(torch.func.grad(loss, 1), (0, None))(torch.stack([weights, weights]), parameters)
    assert_close([x[1] for x in found.values()], list(expected), 1e-10)
    assert torch.autograd.gradgradcheck(lambda w: loss(w, parameters), weights, fast_mode=True)


def test_autocast():
    model, inputs = Batches(), make_inputs(3, 7, 17)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(*inputs)
    assert found.dtype == torch.float32
    assert_close(found, model(*inputs), 2e-2)


def test_sparse_gradients():
    model, sparse, inputs = Batches(), Batches(sparse=True), make_inputs(3, 7, 17)
    sparse.load_state_dict(model.state_dict())
    found = step(sparse, inputs)
    assert sparse.words.phase.grad.is_sparse
    assert_close([x.to_dense() for x in found], step(model, inputs))


@pytest.mark.parametrize("offsets", [[1, 2, 3], [0, 9, 4], [0, 3, 99]])
def test_a_traced_graph_refuses_bad_offsets(offsets):
    layer, head, flat = ql.ComplexEmbeddingMixture(V, D), ql.Measurement(D, G), ids(1, 17)[0]
    with pytest.raises((RuntimeError, ValueError), match="offsets"):
        compiled_once(lambda offsets: head(layer(flat, offsets=offsets)))(torch.tensor(offsets))
