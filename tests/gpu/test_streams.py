"""The kernels' manners on the host: streams, devices, graphs, synchronisation and compilation."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from qlayers.runtime.replay import RUNS_BEFORE_RECORDING
from tests.kernels.cases import FUNCTIONS, Inputs, make, step

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.parametrize("algebra", FUNCTIONS, indirect=True)]
SIZES = 6, 32, 64, 48


def run(name, inputs):
    return step(name, inputs, lambda output: output.detach().cos())


def overwrite(inputs, others):
    for target, source in zip(inputs.flat(), others.flat(), strict=True):
        target.copy_(source)


@pytest.fixture(params=[1, RUNS_BEFORE_RECORDING + 1], ids=["stepwise", "replayed"])
def warm_up(request, algebra):
    """Run once, or until the next run is a replay."""
    return lambda inputs: [run(algebra, inputs) for _ in range(request.param)][-1]


@pytest.mark.parametrize("start", [0, 1])
def test_a_replay_gives_the_bits_of_the_first_run(algebra, start):
    """With a start of one, no batched tensor begins where its memory does."""

    def sample():
        inputs = make(algebra, SIZES[0] + start, SIZES[1] + 1, *SIZES[2:])
        return inputs._replace(batched=[x[start:] if torch.is_tensor(x) else x for x in inputs.batched])

    inputs = sample()
    expected = run(algebra, inputs)
    for _ in range(RUNS_BEFORE_RECORDING):
        run(algebra, sample())
    assert all(map(torch.equal, run(algebra, inputs), expected))


def test_threads_on_their_own_streams(algebra):
    inputs = [make(algebra, *SIZES) for _ in range(4)]
    expected = [run(algebra, each) for each in inputs]
    torch.cuda.synchronize()

    def on_its_stream(each):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run(algebra, each) for _ in range(5)][-1]

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(on_its_stream, inputs))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, *pair)) for pair in zip(found, expected, strict=True))


def test_side_stream(algebra, warm_up):
    inputs, others = make(algebra, *SIZES), make(algebra, *SIZES)
    expected = warm_up(others)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run before the inputs change
        overwrite(inputs, others)
        found = run(algebra, inputs)
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_graph_capture(algebra, warm_up):
    inputs = make(algebra, *SIZES)
    warm_up(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run(algebra, inputs)
    for _ in range(2):
        overwrite(inputs, make(algebra, *SIZES))
        graph.replay()
        assert all(map(torch.equal, found, run(algebra, inputs)))


def test_no_synchronisation(algebra, warm_up):
    inputs = make(algebra, *SIZES)
    expected = warm_up(inputs)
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


def test_tensors_on_a_device_that_is_not_current(algebra, warm_up):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = make(algebra, *SIZES)
    moved = Inputs(*([x.to("cuda:1") for x in group] for group in inputs))
    warm_up(moved)
    for found, expected in zip(run(algebra, moved), run(algebra, inputs), strict=True):
        torch.testing.assert_close(found.cpu(), expected.cpu())
