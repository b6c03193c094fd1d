"""A whole training step of a text classifier, optimiser included. Only the quantum layers differ between contenders."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, embedding

import qlayers as ql
from tests.benchmarks import cases, estimates, meters, runner, workloads
from tests.benchmarks.meters import DEVICE
from tests.benchmarks.names import OURS

CHAIN = cases.NINE["chain-large"]


def in_torch(chain, net, ids, dtype=torch.float32):
    """The first three layers as a rival computes them. The batch has no padding, which spares it the mask."""
    amplitude, phase = (embedding(ids, table, 0).to(dtype) for table in (net[0].amplitude, net[0].phase))
    weights = torch.full(ids.shape, 1 / ids.shape[1], dtype=dtype, device=ids.device)
    return chain(amplitude, phase, weights, net[2].weight.to(dtype))


@pytest.mark.training
@pytest.mark.parametrize("contender", [OURS, *(name for name in CHAIN.rivals if "packed" not in name)])
def test_training_step(timer, contender):
    case, words = (CHAIN.shrunk(), 30) if timer.options.tiny else (CHAIN, 30522)
    batch, tokens, dim, operators = case.sizes.values()
    timer.describe("training", "classifier", contender, "step", sizes=case.sizes | {"V": words})
    rival = case.workload.rivals.get(contender)
    runner.arena_of.cache_clear()
    if rival:
        timer.require_room(estimates.estimate(rival.formula, case.workload.shapes).peak)
    with torch.device(DEVICE):
        net = nn.Sequential(
            ql.ComplexEmbedding(words, dim, padding_idx=0),
            ql.Mixture(),
            ql.Measurement(dim, operators),
            nn.BatchNorm1d(operators),
            nn.Linear(operators, 2),
        )
        ids, labels = workloads.word_ids(batch, tokens, words), torch.randint(2, (batch,))
    quantum = functools.partial(in_torch, rival.build(timer.compile), net) if rival else net[:3]
    head, optimiser = net[3:], torch.optim.Adam(net.parameters(), fused=True)
    with torch.no_grad():
        exact = in_torch(case.workload.exact, net, ids[:2], torch.float64)

    def step():
        probabilities = quantum(ids)
        loss = cross_entropy(head(probabilities), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return probabilities.detach(), loss.detach()

    probabilities, first_loss = step()
    error = ((probabilities[:2] - exact).norm(dim=1) / exact.norm(dim=1)).max().item()
    start = meters.clock()
    (_, second_loss), peak = meters.with_peak(step)
    once = meters.clock() - start
    held = meters.size_of([*net.parameters(), *(x for state in optimiser.state.values() for x in state.values())])
    accurate = error <= runner.TOLERANCE["float32"]
    timer.record.update(errors={"output": error}, accurate=accurate, peak=None if peak is None else held + peak)
    timer.time(step, once)
    assert accurate, error
    assert second_loss < first_loss
