"""Weight decay shrinks learned vectors, and the gradient of a normalised one grows as 1 / length."""

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets

IDS = torch.tensor([[0, 1, 2], [3, 4, 1]])
# The layer, its parameter that is normalised, and a call that gives probabilities.
CASES = {
    "embedding": (
        lambda: ql.ComplexEmbedding(5, 6),
        "amplitude",
        lambda layer, x: F.measure(F.mix(layer(IDS.to(x.device))), x),
    ),
    "bag": (lambda: ql.ComplexEmbeddingBag(5, 6), "amplitude", lambda layer, x: F.measure(layer(IDS.to(x.device)), x)),
    "measurement": (lambda: ql.Measurement(6, 5), "weight", lambda layer, x: layer(x)),
    "products": (lambda: ql.Measurement((2, 3), 5), "weight", lambda layer, x: layer(x)),
    "gate": (lambda: ql.Entanglement(2, 3), "weight", lambda layer, x: F.measure(layer(x[:, :2], x[:, 3:]), x)),
}


@pytest.mark.parametrize("scale", [1e-6, 1e-25, 2.0**-135])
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
    assert 1 < torch.autograd.grad(found.square().sum(), parameter)[0].norm() < 1e4


def test_eval_mode_and_zero_rows_are_exact(device):
    layer, ids = ql.ComplexEmbedding(3, 4, device=device), torch.arange(3, device=device)
    with torch.no_grad():
        layer.amplitude.mul_(torch.tensor([[1], [1e-6], [0]], device=device))
    lifted = layer(ids).real
    assert torch.equal(lifted[::2], layer.amplitude[::2])
    assert lifted[1].norm().item() == pytest.approx(1e-3)
    assert torch.equal(layer.eval()(ids).real, layer.amplitude)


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
