"""qlayers beside each rival on every case, with errors and memory taken in the same run."""

import bisect
import functools
from dataclasses import replace

import pytest
import torch

from tests.benchmarks import cases, estimates, rivals, runner
from tests.benchmarks.meters import DEVICE
from tests.benchmarks.names import BOTH, GRAPH, ONE_THREAD, OURS

_MARKS = {ONE_THREAD: "threads", GRAPH: "graphs"}


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        trials = [
            pytest.param(
                case,
                contender,
                pass_,
                id=f"{case.group}-{case.name}-{contender}-{pass_}".replace(" ", "_"),
                marks=[
                    getattr(pytest.mark, mark)
                    for mark in (case.group, _MARKS.get(contender), _MARKS.get(pass_))
                    if mark
                ],
            )
            for case, contender, pass_ in cases.trials(metafunc.config.option.tiny)
        ]
        metafunc.parametrize("case, contender, pass_", trials)


def test_speed(timer, case, contender, pass_):
    runner.run(timer, case, contender, pass_)


@functools.cache
def largest_naive_chain(tiny):
    """chain-large at the largest batch, of at least one, where naive torch is expected to fit."""
    full = cases.NINE["chain-large"].shrunk() if tiny else cases.NINE["chain-large"]
    runner.arena_of.cache_clear()

    def at(batch):
        return replace(full, group="largest", sizes=full.sizes | {"B": batch}, admits="naive".__eq__)

    def needed(batch):
        return estimates.estimate(rivals.chain_naive, at(batch).workload.shapes).peak

    fitting = bisect.bisect(range(1, full.sizes["B"] + 1), 0.97 * estimates.room(DEVICE), key=needed)
    return at(max(1, fitting))


@pytest.mark.largest
@pytest.mark.parametrize("contender", [OURS, "naive"])
def test_largest_batch_where_naive_fits(timer, contender):
    runner.run(timer, largest_naive_chain(timer.options.tiny), contender, BOTH)


@pytest.mark.bandwidth
def test_bandwidth(timer):
    source = torch.rand(2**10 if timer.options.tiny else 2**28 if DEVICE == "cuda" else 2**26, device=DEVICE)
    target = torch.zeros_like(source)
    timer.describe("bandwidth", "copy", OURS, "copy", traffic=2 * source.nbytes)
    timer.time(lambda: target.copy_(source))
    assert torch.equal(target, source)
