"""The toolbox under torch.compile, torch.export, torch.func, autocast and on the meta device."""

import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import evaluate, kets, ragged_mask
from tests.contract.kinds import KINDS, dense
from tests.contract.test_toolbox import FUNCTIONS, VARIANTS, composed

# Every function, each on another kind of state.
IN_TURN = [(list(KINDS)[5 * turn % len(KINDS)], name) for turn, name in enumerate(FUNCTIONS | VARIANTS)]


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize(("kind", "function"), IN_TURN)
def test_vmap_of_grad(kind, function):
    call, _, *inputs = composed(kind, function)
    other = composed(kind, function)[2:]
    (output, gradient, *_), upstream = evaluate(call, inputs)

    def loss(*xs):
        result = call(*xs)
        return (result * upstream.conj()).real.sum(), result

    found = torch.func.vmap(torch.func.grad(loss, has_aux=True))(*map(torch.stack, zip(other, inputs, strict=True)))
    torch.testing.assert_close((found[0][1], found[1][1]), (gradient, output), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "function"), IN_TURN)
def test_autocast_and_meta(kind, function):
    call, _, *inputs = composed(kind, function)
    expected = call(*inputs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(call(*inputs), expected, rtol=3e-2, atol=3e-2)
    planned = call(*[x.to("meta") for x in inputs])
    assert (planned.shape, planned.dtype) == (expected.shape, expected.dtype)


class Network(nn.Module):
    """Windows of entangled pairs, a channel, arithmetic with a learned factor, and both kinds of measurement."""

    def __init__(self):
        super().__init__()
        self.entanglement, self.mixture = ql.Entanglement(2, 3), ql.Mixture(window=(1, 3))
        self.measurement, self.channel, self.povm = ql.Measurement((2, 3), 4), ql.Channel(3, 4, 2), ql.POVM(4, 4)
        self.share = nn.Parameter(torch.tensor(0.3))

    def forward(self, x, y, mask):
        windows = self.mixture(self.entanglement(x, y), None, mask)
        local = F.masked_max(self.measurement(windows).flatten(-2), mask)
        whole = F.mix(F.tensor_product(x, y), F.masked_softmax(x.real[..., 0], mask), mask)
        rho = self.channel(F.partial_trace(whole, (2, 3), [1]))
        rho = self.share * rho + rho * self.share.square() - rho / (9 + self.share)
        return torch.cat([local, checkpoint(self.povm, rho, use_reentrant=False), F.purity(rho)[:, None]], -1)


def batch(size, tokens):
    return kets(size, tokens, 2), kets(size, tokens, 3), ragged_mask(size, tokens)


def test_compiles_as_one_graph_for_every_size():
    network = Network()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="eager")
    inputs = batch(5, 7)
    torch.testing.assert_close(compiled(*inputs), network(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = batch(9, 11)
        torch.testing.assert_close(compiled(*inputs), network(*inputs))


def test_exports_with_dynamic_batch_and_length():
    network, axes = Network(), {0: torch.export.Dim("batch", min=2), 1: torch.export.Dim("tokens", min=2)}
    program = torch.export.export(network, batch(5, 7), dynamic_shapes=[axes] * 3).module()
    for inputs in (batch(2, 2), batch(4, 30)):
        torch.testing.assert_close(program(*inputs), network(*inputs))


class Identity(nn.Module):
    def forward(self, state):
        return state.detach()


@pytest.mark.parametrize("kind", ["mixed entangled", "windows of products"])
def test_nested_states_cross_the_boundary_of_a_saved_program(kind):
    state, file = KINDS[kind].build(*KINDS[kind].inputs()), io.BytesIO()
    torch.export.save(torch.export.export(Identity(), (state,)), file)
    file.seek(0)
    torch.testing.assert_close(dense(torch.export.load(file).module()(state)), dense(state))


def test_inductor_gives_the_right_gradients():
    """Only generated code shows the two faults that `pure.parts` and `orthonormal_columns` steer around."""
    layer = ql.Measurement(6, 4, orthonormal=True)

    def function(offset, x, y, gate):
        return torch.func.functional_call(layer, {"offset": offset}, F.entangle(x, y, gate))

    inputs = layer.offset, kets(5, 2), kets(5, 3), kets(2, 3)
    expected, upstream = evaluate(function, inputs)
    torch.testing.assert_close(evaluate(torch.compile(function, fullgraph=True), inputs, upstream)[0], expected)
