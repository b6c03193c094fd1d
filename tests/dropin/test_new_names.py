"""The functions for building new nets, against their formulas and under torch's tools."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import assert_close, step
from tests.dropin.inputs import kets


def gram(x):
    x = x / x.norm(dim=-1, keepdim=True)
    return x.mT @ x.conj() / x.shape[-2]


def diagonal(rho):
    return rho.diagonal(0, -2, -1).real


def renyi(rho, alpha):
    return torch.linalg.eigvalsh(rho).pow(alpha).sum(-1).log() / (1 - alpha)


def logarithm(rho):
    values, vectors = torch.linalg.eigh(rho)
    return vectors * values.log().unsqueeze(-2) @ vectors.mH


# Each takes kets [B, 2, 9, 4], first in qlayers and then from their dense mixtures [B, 2, 4, 4].
CASES = {
    "reshape": (lambda x: F.measure(F.mix(x).reshape(-1)), lambda rho: diagonal(rho).flatten(0, 1)),
    "cat": (
        lambda x: F.measure(F.cat([F.mix(x), 2 * F.mix(x)], 1)),
        lambda rho: diagonal(torch.cat([rho, 2 * rho], 1)),
    ),
    "sum": (lambda x: F.measure(F.mix(x).sum(0)), lambda rho: diagonal(rho.sum(0))),
    "mean": (lambda x: F.measure(F.mix(x).mean(1), log=True), lambda rho: diagonal(rho.mean(1)).log()),
    "materialize": (lambda x: F.purity(F.mix(x).materialize()), lambda rho: diagonal(rho @ rho).sum(-1)),
    "renyi 2": (lambda x: F.entropy(F.mix(x), alpha=2), lambda rho: renyi(rho, 2)),
    "renyi 0.5": (lambda x: F.entropy(F.mix(x), alpha=0.5), lambda rho: renyi(rho, 0.5)),
    "cross_entropy": (
        lambda x: F.cross_entropy(F.mix(x[:, 0]), F.mix(x[:, 1])),
        lambda rho: -diagonal(rho[:, 0] @ logarithm(rho[:, 1])).sum(-1),
    ),
}


class Net(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_every_way_of_running(name):
    net, formula, x = Net(CASES[name][0]), CASES[name][1], kets(3, 2, 9, 4)
    expected = step(Net(lambda x: formula(gram(x))), (x.to(torch.complex128),))
    torch.compiler.reset()
    for way in (net, torch.compile(net, fullgraph=True, backend="aot_eager"), torch.export.export(net, (x,)).module()):
        assert_close(step(net, (x,), way), expected)
    assert_close(torch.func.vmap(net)(x[None])[0], expected[0])
    assert torch.autograd.gradgradcheck(net, x[:1].to(torch.complex128).requires_grad_(), fast_mode=True)


def test_a_hidden_markov_model_starts_from_given_operators():
    kraus, symbols = torch.linalg.qr(kets(3 * 2 * 4, 4)).Q.reshape(3, 2, 4, 4), torch.randint(3, (5, 7))
    layer = ql.HiddenMarkov.from_kraus(kraus)
    assert_close(layer.kraus, kraus)
    assert_close(layer(symbols), F.observe(layer.start, kraus, symbols)[0])
