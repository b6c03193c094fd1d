"""A training step of each example model that no job covers, optimiser included, beside the same code on naive formulas.

The inputs are random, at the sizes of a typical batch of the example's default data set.
"""

import contextlib

import pytest
import torch
from torch.nn.functional import cross_entropy

pytest.importorskip("pooch", reason='needs the examples: pip install ".[examples]"')

from examples import qmf, qmn, qmnn, qpm
from examples.common.conversations import MELD_CLASSES, SPEAKERS
from examples.common.posts import IDS, Tokens
from tests.benchmarks import meters, naive
from tests.benchmarks.names import OURS

FEATURES = 384


def ragged(*shape):
    """A mask whose rows hold from one to all of their places."""
    return torch.arange(shape[-1]) <= torch.randint(shape[-1], (*shape[:-1], 1))


def tokens(*shape):
    return Tokens(torch.randn(*shape, FEATURES) / 3, torch.randint(1, IDS, shape) * ragged(*shape), ragged(*shape))


def qmf_step(batch):
    sizes, length = (101, 101, 74), 2 * qmf.REACH + 1
    modalities = [torch.randn(batch, length, size) for size in sizes]
    return qmf.QMF(sizes, length), [modalities, ragged(batch, length), torch.arange(length).expand(batch, -1)]


def qmnn_step(batch):
    inputs = [torch.randn(batch, 22, FEATURES) / 3], torch.randint(SPEAKERS, (batch, 22)), ragged(batch, 22)
    return qmnn.QMNN([FEATURES], qmnn.DIMS["meld"], MELD_CLASSES), inputs


def qmn_step(batch):
    mask, speakers = ragged(batch, 20), torch.randint(SPEAKERS, (batch, 20))
    return qmn.QMN(FEATURES), [tokens(int(mask.sum()), 40), speakers, speakers, mask]


def qpm_step(batch):
    return qpm.QPM([FEATURES], {"sarcasm": 2, "sentiment": 3}), [tokens(batch, qpm.TURNS, 48)]


STEPS = {
    "qmf": (qmf_step, 2),  # at the usual batch of 32, its naive form stores gigabytes
    "qmnn": (qmnn_step, qmnn.SCHEDULES["meld"].batch_size),
    "qmn": (qmn_step, qmn.SCHEDULES["meld"].batch_size),
    "qpm": (qpm_step, qpm.SCHEDULE.batch_size),
}


def loss_of(outputs):
    """Cross-entropy against arbitrary labels."""
    return sum(cross_entropy(x, torch.arange(len(x), device=x.device) % x.shape[1]) for x in outputs.values())


@pytest.mark.examples
@pytest.mark.parametrize("contender", [OURS, "naive"])
@pytest.mark.parametrize("name", STEPS)
def test_example_step(timer, name, contender, monkeypatch):
    build, batch = STEPS[name]
    if timer.options.tiny:
        batch = 3
        monkeypatch.setattr(qmf, "DIM", 3)
    timer.describe("examples", name, contender, "step", sizes={"B": batch})
    with torch.device(meters.DEVICE):
        model, inputs = build(batch)
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        loss = loss_of(model(*inputs))
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    torch.manual_seed(0)
    with torch.no_grad():
        expected = loss_of(model(*inputs))
    with contextlib.nullcontext() if contender == OURS else naive.swapped_in():
        torch.manual_seed(0)  # the same dropout
        start = meters.clock()
        loss = step()
        timer.time(step, meters.clock() - start)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=0)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
