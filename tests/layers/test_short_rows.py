"""Weight decay shrinks learned vectors, and the gradient of a normalised one grows as 1 / length."""

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import assert_rows_close, kets

IDS = torch.tensor([[0, 1, 2], [3, 4, 1]])
# The layer, its parameter that is normalised, and a call that gives probabilities.
CASES = {
    "embedding": (
        lambda: ql.ComplexEmbedding(5, 6),
        "amplitude",
        lambda layer, x: F.measure(F.mix(layer(IDS.to(x.device))), x),
    ),
    "bag": (lambda: ql.ComplexEmbeddingBag(5, 6), "amplitude", lambda layer, x: F.measure(layer(IDS.to(x.device)), x)),
    "words": (
        lambda: ql.ComplexEmbeddingMixture(5, 6),
        "amplitude",
        lambda layer, x: F.measure(layer(IDS.to(x.device)), x),
    ),
    "order": (
        lambda: ql.ComplexOrderEmbedding(5, 6),
        "amplitude",
        lambda layer, x: F.measure(layer(IDS.to(x.device)), x),
    ),
    "rnn": (lambda: ql.DensityRNN(6), "start_weight", lambda layer, x: F.measure(layer(x), x)),
    "markov": (lambda: ql.HiddenMarkov(5, 6), "start_weight", lambda layer, x: layer(IDS.to(x.device))),
    "measurement": (lambda: ql.Measurement(6, 5), "weight", lambda layer, x: layer(x)),
    "products": (lambda: ql.Measurement((2, 3), 5), "weight", lambda layer, x: layer(x)),
    "gate": (lambda: ql.Entanglement(2, 3), "weight", lambda layer, x: F.measure(layer(x[:, :2], x[:, 3:]), x)),
}


@pytest.mark.parametrize("scale", [1e-6, 1e-19, 1e-25, 2.0**-135])
@pytest.mark.parametrize("case", CASES)
def test_a_short_row_keeps_its_direction_and_a_bounded_gradient(device, case, scale):
    make, name, call = CASES[case]
    layer, x = make().to(device), kets(4, 6).to(device)
    parameter = getattr(layer, name)
    with torch.no_grad():
        parameter.copy_(torch.randint_like(parameter, 1, 30) * torch.randn_like(parameter).sign())  # exact if subnormal
        expected = call(layer, x)
        parameter.mul_(scale)
    found = call(layer, x)
    torch.testing.assert_close(found, expected)
    assert 0.1 < torch.autograd.grad(found.square().sum(), parameter)[0].norm() < 1e4


TABLES = [ql.ComplexEmbedding, ql.ComplexOrderEmbedding]
LENGTHS = torch.tensor([1, 2e-3, 5e-4, 1e-6, 1e-12, 2e-20, 0])


def table_of_lengths(kind, device, dim=6):
    vectors = nn.functional.normalize(torch.randn(len(LENGTHS), dim)) * LENGTHS[:, None]
    layer = kind.from_pretrained(vectors, freeze=False).to(device)
    nn.init.normal_(layer.phase)
    return layer, torch.arange(len(LENGTHS), device=device)


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_the_same_kets_in_both_modes(device, kind):
    layer, ids = table_of_lengths(kind, device)
    assert torch.equal(layer.train()(ids), layer.eval()(ids))


def test_other_learned_vectors_are_the_same_in_both_modes(device):
    for layer, name in [(ql.Entanglement(2, 3), "gate"), (ql.DensityRNN(4), "start"), (ql.HiddenMarkov(3, 4), "start")]:
        layer.to(device).load_state_dict({key: x * 1e-15 for key, x in layer.state_dict().items()})
        assert torch.equal(getattr(layer.train(), name), getattr(layer.eval(), name))


@pytest.mark.parametrize(
    ("kind", "dim"),
    [(TABLES[0], 6), (TABLES[0], 2100), (TABLES[1], 150), (ql.ComplexEmbeddingBag, 6), (ql.ComplexEmbeddingBag, 2100)],
)
def test_only_a_short_rows_amplitudes_get_less_than_the_true_gradient(device, kind, dim):
    layer, ids = table_of_lengths(kind, device, dim)
    upstream = torch.randn_like(layer(ids)) * 2.0**16  # as under a GradScaler
    (amplitude, *others), (true, *true_others) = [
        torch.autograd.grad(layer.train(mode)(ids), list(layer.parameters()), upstream) for mode in (True, False)
    ]
    factors = torch.where(LENGTHS == 0, 1, (LENGTHS / 1e-3).clamp_max(1)).to(device)
    assert_rows_close(amplitude / factors[:, None] / 1e15, true.double() / 1e15, tolerance=1e-4)
    torch.testing.assert_close(others, true_others)


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_of_zeros_learns_where_lengths_count(kind):
    layer, target = kind.from_pretrained(torch.zeros(5, 6), freeze=False), torch.randn(5, 6)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(60):
        optimiser.zero_grad()
        (layer(torch.arange(5)[:, None])[:, 0].real - target).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(layer.amplitude.detach(), target, atol=1e-3, rtol=0)


def test_adam_with_weight_decay_leaves_gradients_bounded():
    net = nn.Sequential(ql.ComplexEmbedding(40, 8), ql.Mixture(), ql.Measurement(8, 4), nn.Linear(4, 2))
    optimiser = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=1e-4)
    for step in range(600):
        ids = torch.randint(20 if step < 590 else 40, (8, 4))  # half of the words are first seen at the end
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(ids), ids[:, 0] % 2).backward()
        assert nn.utils.get_total_norm([parameter.grad for parameter in net.parameters()]) < 1e3
        optimiser.step()


@pytest.mark.parametrize("dim", [6, (2, 3)])
def test_a_scaled_measurement_gives_d_times_the_probabilities(dim):
    plain, scaled, x = ql.Measurement(dim, 5), ql.Measurement(dim, 5, scaled=True), kets(4, 6)
    scaled.load_state_dict(plain.state_dict())
    torch.testing.assert_close(scaled(x), 6 * plain(x))


def test_a_scaled_net_does_in_eval_mode_what_it_learned():
    net = nn.Sequential(
        ql.ComplexEmbedding(50, 256),
        ql.Mixture(),
        ql.Measurement(256, 64, scaled=True),
        nn.BatchNorm1d(64),
        nn.Linear(64, 2),
    )
    ids, optimiser = torch.randint(50, (32, 4)), torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(25):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(ids), ids[:, 0] % 2).backward()
        optimiser.step()
    assert nn.functional.cross_entropy(net.eval()(ids), ids[:, 0] % 2) < 0.1
