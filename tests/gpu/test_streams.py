"""The kernels' manners on the host: streams, devices, graphs, synchronisation and compilation."""

import pytest
import torch

from tests.kernels.cases import FUNCTIONS, Inputs, make, step

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.parametrize("algebra", FUNCTIONS, indirect=True)]
SIZES = 6, 32, 64, 48


def run(name, inputs):
    return step(name, inputs, lambda output: output.detach().cos())


def overwrite(inputs, others):
    for target, source in zip(inputs.flat(), others.flat(), strict=True):
        target.copy_(source)


def test_side_stream(algebra):
    inputs, others = make(algebra, *SIZES), make(algebra, *SIZES)
    expected = run(algebra, others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the inputs change
        overwrite(inputs, others)
        found = run(algebra, inputs)
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_graph_capture(algebra):
    inputs = make(algebra, *SIZES)
    run(algebra, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(algebra, inputs)
    for _ in range(2):
        overwrite(inputs, make(algebra, *SIZES))
        graph.replay()
        assert all(map(torch.equal, found, run(algebra, inputs)))


def test_no_synchronisation(algebra):
    inputs = make(algebra, *SIZES)
    expected = run(algebra, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = run(algebra, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))


def test_new_lengths_compile_nothing(algebra, monkeypatch):
    run(algebra, make(algebra, *SIZES))
    compiled = []
    monkeypatch.setattr(
        "triton.knobs.runtime.jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for batch, tokens in [(1, 1), (3, 5), (16, 16), (5, 131), (1, 5000)]:
        run(algebra, make(algebra, batch, SIZES[1] if algebra == "measure_product" else tokens, *SIZES[2:]))
    assert not compiled


def test_tensors_on_a_device_that_is_not_current(algebra):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = make(algebra, *SIZES)
    moved = Inputs(*([x.to("cuda:1") for x in group] for group in inputs))
    for found, expected in zip(run(algebra, moved), run(algebra, inputs), strict=True):
        torch.testing.assert_close(found.cpu(), expected.cpu())
