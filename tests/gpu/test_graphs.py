"""The recipes for CUDA graphs of docs/gpu.md. A rehearsal runs the same steps, with nothing captured."""

import copy

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from tests.docs.pages import run_page
from tests.kernels.cases import DEVICE

WORDS, BATCH, BUCKETS = 100, 8, (16, 48)
LENGTHS = 5, 40, 16, 33, 9, 48, 12, 20  # each bucket is warmed up, captured and then replayed
pytestmark = pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")


class Entropy(nn.Module):
    def forward(self, rho):
        return F.entropy(rho)[:, None]


def words(dim):
    return ql.ComplexEmbeddingMixture(WORDS, dim, padding_idx=0)


class Qubits(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = nn.Parameter(torch.randn(WORDS, 2))

    def forward(self, ids):
        gates = [("ry", (0,), 0), ("cnot", (0, 1)), ("rx", (1,), 1)]
        return F.pauli_expectations(F.circuit(gates, nn.functional.embedding(ids, self.angles)), "z").mean(1)


NETS = {
    "text": lambda: nn.Sequential(words(32), ql.Measurement(32, 20), nn.Linear(20, 2)),
    "QR": lambda: nn.Sequential(words(16), ql.Unitary(16), ql.POVM(16, 3)),
    "our solver": lambda: nn.Sequential(words(8), Entropy()),
    "circuit": Qubits,
}


def sentences(length):
    """Padded to the next bucket."""
    ids = torch.randint(1, WORDS, (BATCH, length), device=DEVICE)
    return nn.functional.pad(ids, (0, min(size for size in BUCKETS if size >= length) - length))


def assert_trains_alike(net, twin, call):
    """`call` runs the net. After each step the twin gets its parameters, so that rounding does not add up."""
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    for length in LENGTHS:
        ids, found = sentences(length), []
        for module, run in (net, call), (twin, twin):
            module.zero_grad()
            output = run(ids)
            output.square().sum().backward()
            found.append([output.detach().clone(), *[x.grad.clone() for x in module.parameters()]])
            del output
        for ours, expected in zip(*found, strict=True):
            assert (ours - expected).norm() <= 1e-4 * expected.norm() + 1e-6
        optimiser.step()
        twin.load_state_dict(net.state_dict())


@pytest.fixture
def skipped_graphs():
    """How often Inductor has declined to capture a graph."""
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    yield lambda: counters["inductor"]["cudagraph_skips"]
    torch.compiler.reset()


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_reduce_overhead(make, skipped_graphs):
    net = make().to(DEVICE)
    compiled = torch.compile(net, mode="reduce-overhead", dynamic=False, fullgraph=True)
    assert_trains_alike(net, copy.deepcopy(net), compiled)
    assert DEVICE == "cpu" or not skipped_graphs()


def test_reduce_overhead_runs_torchs_solver_outside_its_graphs(skipped_graphs):
    net = nn.Sequential(words(64), Entropy()).to(DEVICE)  # the longer bucket gives sides of 48
    assert_trains_alike(net, copy.deepcopy(net), torch.compile(net, mode="reduce-overhead", dynamic=False))


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_make_graphed_callables(make):
    net = make().to(DEVICE)
    twin = copy.deepcopy(net)
    graphed = torch.cuda.make_graphed_callables if DEVICE == "cuda" else lambda module, _: module
    # It replaces a module's `forward`, so each bucket has a wrapper of its own.
    steps = {size: graphed(nn.Sequential(net), (sentences(size),)) for size in BUCKETS}
    assert_trains_alike(net, twin, lambda ids: steps[ids.shape[1]](ids))


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_a_graph_of_a_frozen_net_follows_load_state_dict(make, gpu):
    frozen, ids, graph = ql.freeze(make().cuda()), sentences(16), torch.cuda.CUDAGraph()
    frozen(ids)
    with torch.cuda.graph(graph):
        output = frozen(ids)
    for _ in range(2):
        other = make().cuda().eval()
        frozen.load_state_dict(other.state_dict())
        spoilers = [torch.full((2**power,), torch.nan, device="cuda") for power in range(4, 16) for _ in range(8)]
        ids.copy_(sentences(16))
        graph.replay()
        torch.testing.assert_close(output, other(ids), rtol=1e-4, atol=1e-5)
        del spoilers


def test_the_manuals_page(gpu, skipped_graphs):
    page = run_page("gpu.md")
    ids = page.batches[0]
    torch.testing.assert_close(page.graphed[16](page.padded(ids)), page.net(ids))
    assert not skipped_graphs()
