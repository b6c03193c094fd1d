"""The suite's own instruments: a ratio or a verdict is only as good as they are."""

import itertools
import sys

import numpy as np
import pytest
import torch

from tests.benchmarks import accuracy, fit_costs, jobs, meters, onednn


@pytest.mark.skipif(meters.DEVICE != "cpu" or sys.platform != "linux", reason="reads Linux's resident set")
@pytest.mark.parametrize("mebibytes", [8, 8, 64])  # the second finds the first one's freed memory in the heap
def test_peak_sees_memory_that_torch_did_not_allocate(mebibytes):
    _, peak = meters.with_peak(lambda: np.ones(mebibytes * 2**20, np.uint8).sum())
    assert peak / 2**20 == pytest.approx(mebibytes, abs=4)


def test_steps_take_turns_and_each_gets_its_own_time(monkeypatch):
    now, calls = [0.0], []

    def lasting(length):
        def step():
            now[0] += length
            calls.append(length)

        return step

    monkeypatch.setattr(meters, "clock", lambda: now[0])
    found = meters.take_turns({"short": lasting(0.001), "long": lasting(0.02)}, budget=0.5)
    assert found == pytest.approx({"short": 0.001, "long": 0.02})
    assert len(list(itertools.groupby(calls))) > 30 and now[0] < 0.6


@pytest.mark.parametrize("position", range(4))
def test_the_judge_sees_one_wrong_row_and_leaves_the_job_in_float32(position):
    job = jobs.JOBS["evolve"](tiny=True)
    judge = accuracy.Judge(job, trains=True)
    results = judge.step(job.ours)
    assert (results[0].dtype, judge.answers[0].dtype) == (torch.float32, torch.float64)
    assert judge.fault(results) is None
    results[position][-1] *= 1.001
    assert judge.errors(results)["gradients" if position else "output"] == pytest.approx(0.001, rel=0.01)
    assert ("gradients" if position else "output") in judge.fault(results)


@pytest.mark.skipif(not onednn.AVAILABLE, reason="this torch has no oneDNN")
@pytest.mark.parametrize("right_shape", [(256, 260), (2, 256, 260)])
def test_onednn_product_at_a_size_that_reaches_the_library(right_shape):
    inputs = [torch.randn(2, 256, 270).mT.requires_grad_(), torch.randn(right_shape, requires_grad=True)]
    upstream = torch.randn(2, 270, 260)
    outputs = onednn.matmul(*inputs), torch.matmul(*inputs)
    found, expected = ([x, *torch.autograd.grad(x, inputs, upstream)] for x in outputs)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-4)


def test_fitting_recovers_known_rates():
    works, rates = np.random.default_rng(0).uniform(1, 1000, (30, 5)), np.array([0.03, 0.5, 0, 20, 3000])
    works[:, -1] = 1
    found, spread = fit_costs.fit(works, works @ rates + 1000, overhead=1000)
    assert found == pytest.approx(rates, abs=1e-6) and spread == pytest.approx(1)


def test_every_operation_with_rates_can_be_timed(monkeypatch, capsys):
    monkeypatch.setattr(fit_costs, "MOST_WORK", 1e7)
    fit_costs.main([f"--shapes={fit_costs.FEWEST_SHAPES}", "--seconds=3600"])
    rows = eval(f"{{{capsys.readouterr().out}}}", {"Work": lambda *rates: rates})
    assert list(rows) == [name for name in fit_costs.RATES["CPU"] if name]
    assert all(min(rates) >= 0 and rates[-1] > 0 for rates in rows.values())
