"""The suite's own instruments: a ratio or a verdict is only as good as they are."""

import sys

import numpy as np
import pytest
import torch

from tests.benchmarks import accuracy, estimates, jobs, meters, onednn, workloads


@pytest.mark.skipif(meters.DEVICE != "cpu" or sys.platform != "linux", reason="reads Linux's resident set")
@pytest.mark.parametrize("mebibytes", [8, 8, 64])  # the second finds the first one's freed memory in the heap
def test_peak_sees_memory_that_torch_did_not_allocate(mebibytes):
    _, peak = meters.with_peak(lambda: np.ones(mebibytes * 2**20, np.uint8).sum())
    assert peak / 2**20 == pytest.approx(mebibytes, abs=4)


def test_estimate_counts_both_passes_and_frees():
    found = estimates.estimate(lambda a, b: (a @ b).neg().neg().sum(0), ((1000, 2), (2, 500)))
    product = 4 * 1000 * 500
    assert (found.flops, found.largest) == (3 * 2 * 1000 * 2 * 500, product)
    assert found.peak == pytest.approx(2 * product, rel=0.01)


@pytest.mark.parametrize("position", range(5))
def test_judge_sees_one_wrong_row_of_the_output_or_any_gradient(position):
    workload = workloads.chain(B=9, L=3, D=4, G=8)
    inputs, upstream = [x.requires_grad_() for x in workload.inputs()], torch.randn(9, 8)
    judge = accuracy.Judge(workload, inputs, upstream)
    results = accuracy.differentiate(workload.ours, inputs, upstream)
    assert max(judge.errors(results, rival=False).values()) < 1e-5
    results[position][-1] *= 1.01
    assert judge.errors(results, rival=False)["gradients" if position else "output"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("position", range(4))
def test_reference_sees_one_wrong_row_and_leaves_the_job_in_float32(position):
    job = jobs.JOBS["evolve"](tiny=True)
    reference = accuracy.Reference(job, trains=True)
    results = reference.step(job.ours)
    assert (results[0].dtype, reference.exact[0].dtype) == (torch.float32, torch.float64)
    results[position][-1] *= 1.01
    assert reference.errors(results)["gradients" if position else "output"] == pytest.approx(0.01, rel=0.01)


@pytest.mark.skipif(not onednn.AVAILABLE, reason="this torch has no oneDNN")
@pytest.mark.parametrize("right_shape", [(256, 260), (2, 256, 260)])
def test_onednn_product_at_a_size_that_reaches_the_library(right_shape):
    inputs = [torch.randn(2, 256, 270).mT.requires_grad_(), torch.randn(right_shape, requires_grad=True)]
    upstream = torch.randn(2, 270, 260)
    found, expected = (accuracy.differentiate(mm, inputs, upstream) for mm in (onednn.matmul, torch.matmul))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-4)
