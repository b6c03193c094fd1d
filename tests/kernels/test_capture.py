"""What a CUDA graph could not hold: waits for the device and copies from the host, on the GPU's route with no GPU."""

import pytest
import torch

import qlayers.functional as Q
from qlayers.backends import jacobi
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.record import OPERATIONS, as_tuple
from qlayers.runtime.self_check import sample_sizes
from tests.benchmarks.blocks import JOBS
from tests.contract.harness import kets
from tests.dropin.cases import CASES, Model, make_inputs
from tests.dropin.cases import step as step_of_model
from tests.kernels.host_cost import stepper
from tests.kernels.mock_gpu import as_on_a_gpu, waits_in

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu captures real graphs")
TOO_LARGE_FOR_OUR_SOLVER = {"entropy-large": {"_linalg_eigh"}}


def waits_of(step, log):
    """In the second run, since a graph is captured after one."""
    step()
    log.clear()
    step()
    return waits_in(log)


def test_each_kind_of_wait_is_seen():
    x, mask = torch.randn(3, 3), torch.ones(3, dtype=torch.bool)
    steps = [lambda: x.tolist(), lambda: x.cpu(), lambda: x.sum().item(), lambda: bool(x[0, 0]), lambda: x[[0, 1]]]
    steps += [lambda: torch.tensor([1.0]), lambda: torch.linalg.eigh(x), lambda: x.index_put((mask,), x)]
    with as_on_a_gpu() as log:
        assert all(waits_of(step, log) for step in steps) and not waits_of(lambda: x @ x, log)


def test_a_step_of_every_job_can_be_captured():
    """At the full sizes, since those choose the plans. Nothing is computed."""
    jobs = {name: maker() for name, maker in JOBS.items() if name not in ("text-large", "serve-one")}
    with as_on_a_gpu() as log:
        steps = {name: stepper(job.leaves if JOBS[name].trains else [], job.ours) for name, job in jobs.items()}
        found = {name: waits_of(step, log) for name, step in steps.items()}
    assert {name: waits for name, waits in found.items() if waits} == TOO_LARGE_FOR_OUR_SOLVER


def test_a_step_of_every_layer_but_one_can_be_captured():
    models = {name: (Model(name), make_inputs(name)) for name in CASES}
    with as_on_a_gpu() as log:
        found = {name: waits_of(lambda pair=pair: step_of_model(*pair), log) for name, pair in models.items()}
    assert {name: waits for name, waits in found.items() if waits} == {"lindblad": {"linalg_matrix_exp"}}


def test_no_operation_hides_a_wait_from_the_compiler():
    """A compiled graph sees one operator for a whole plan, and takes it to be safe unless it holds torch's solver."""
    calls = {}
    for name, record in OPERATIONS.items():
        sizes, options = record.fit(sample_sizes(record), tuple(x[0] for x in record.options.values()))
        operands = record.sample(sizes, options)
        numbers = [x.requires_grad_() for x in operands if x is not None and (x.is_floating_point() or x.is_complex())]
        calls[name] = record, operands, options, numbers

    def step(record, operands, options, leaves):
        results = [x for x in as_tuple(run_in_any_precision(record, *operands, *options)) if x.requires_grad]
        if results:
            torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results], allow_unused=True)

    with as_on_a_gpu() as log:
        found = {name: waits_of(lambda call=call: step(*call), log) for name, call in calls.items()}
    assert not {name: waits for name, waits in found.items() if waits}


def is_left_out_of_graphs(function, *inputs):
    """Whether Inductor would find an operator that it must not capture, forward or backward."""
    from torch._dynamo.backends.common import aot_autograd

    found = []

    def compiler(graph, _):
        found.extend(torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(function, backend=aot_autograd(fw_compiler=compiler), fullgraph=True)(*inputs)
    return any(found)


def entropy(x, _):
    return Q.entropy(Q.mix(x))


def fidelity(x, y):
    return Q.fidelity(Q.mix(x), Q.mix(y))


@pytest.mark.parametrize(
    ("function", "tokens", "is_dynamic", "is_left_out"),
    [
        (entropy, 5, False, False),
        (entropy, 40, False, True),
        (entropy, 5, True, True),
        (fidelity, 5, False, False),
        (fidelity, 5, True, True),  # one side stays small, but this solver is bound by the larger
    ],
)
def test_only_our_own_solver_is_captured_by_the_compiler(function, tokens, is_dynamic, is_left_out):
    x, y = kets(8, tokens, 48), kets(8, 4, 48)
    if is_dynamic:
        torch._dynamo.mark_dynamic(x, 1)
    assert is_left_out_of_graphs(function, x, y) == is_left_out


def test_a_solver_that_cannot_start_is_left_out_too(monkeypatch):
    monkeypatch.setattr(jacobi, "starts", lambda *_: False)
    assert is_left_out_of_graphs(entropy, kets(8, 5, 48), None)
