"""The benchmarks' whole jobs: right on the device, with no wait for it, and the same in a CUDA graph."""

import pytest
import torch

import qlayers as ql
from qlayers.runtime.replay import RUNS_BEFORE_RECORDING
from tests.benchmarks import meters
from tests.benchmarks.blocks import JOBS
from tests.kernels.cases import DEVICE

WAITING = {"entropy-large"}  # torch's solver serves sides over 32

pytestmark = pytest.mark.parametrize("name", JOBS)


def stepper(name, job, call):
    def step():
        with torch.set_grad_enabled(JOBS[name].trains):
            output = call()
        upstream = torch.arange(output.numel(), device=DEVICE).cos().view(output.shape).to(output.dtype)
        gradients = torch.autograd.grad(output, job.leaves, upstream) if JOBS[name].trains else ()
        return [output.detach(), *gradients]

    return step


def test_a_job_agrees_with_the_reference(name):
    job = JOBS[name](tiny=DEVICE == "cpu")
    step = stepper(name, job, job.ours)
    with ql.use_backend("triton"):
        found = step()
        if DEVICE == "cuda":  # the last of these is a replay
            assert all(map(torch.equal, [step() for _ in range(RUNS_BEFORE_RECORDING + 1)][-1], found))
    with ql.use_backend("reference"):
        expected = step()
    # Among so many maxima, rounding may crown another winner, and so move its gradient.
    for ours, theirs in list(zip(found, expected, strict=True))[: 1 if name in ("windows", "entangled") else None]:
        assert (ours - theirs).norm() <= 1e-4 * theirs.norm()


def test_a_job_waits_for_nothing_and_can_be_captured(name, gpu):
    if name in WAITING:
        pytest.skip("docs/gpu.md lists it among those that wait")
    job = JOBS[name]()
    step, results = stepper(name, job, job.ours), []
    expected = step()
    assert not meters.waits_for_gpu(step)
    replay = meters.as_cuda_graph(lambda: results.append(step()))
    replay()
    torch.testing.assert_close(results[-1], expected)
