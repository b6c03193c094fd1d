"""Whole jobs and single functions beside plain torch, with errors and memory taken in the same run."""

import functools

import pytest
import torch
from torch import nn

import qlayers as ql
from tests.benchmarks import accuracy, blocks, jobs, meters, runner, workloads
from tests.benchmarks.functions import FUNCTIONS
from tests.benchmarks.meters import DEVICE
from tests.benchmarks.names import BOTH, FORWARD, GRAPH, OLD, OURS

MAKERS = blocks.JOBS | FUNCTIONS
NAIVE_COPIES = 3  # of its outer products, which naive torch holds at once
NAIVE_LIMIT = 10**8  # stored numbers; more take many seconds a call on a CPU


def contenders(maker, job):
    found = {OURS: job.ours, OLD: job.old, **job.rivals}
    if maker.group != "functions" and not job.loops:
        found |= {f"{name} compiled": rival for name, rival in job.rivals.items()}
    return {name: function for name, function in (found | {"naive": job.naive}).items() if function}


def trials(tiny):
    for name, maker in MAKERS.items():
        if maker.group == "functions":
            passes, names = (BOTH, FORWARD) if name.endswith("tiny") or not tiny else (), (OURS, "plain")
        else:
            passes = (BOTH if maker.trains else FORWARD, *([GRAPH] if DEVICE == "cuda" else []))
            names = contenders(maker, maker(tiny=True))
        for pass_ in passes:
            marks = [getattr(pytest.mark, maker.group), *([pytest.mark.graphs] if pass_ == GRAPH else [])]
            for contender in names:
                id_ = f"{name}-{contender}-{pass_}".replace(" ", "_")
                yield pytest.param(name, contender, pass_, id=id_, marks=marks)


def pytest_generate_tests(metafunc):
    if "pass_" in metafunc.fixturenames:
        metafunc.parametrize("name, contender, pass_", list(trials(metafunc.config.option.tiny)))


@functools.lru_cache(maxsize=1)
def prepared(maker, tiny):
    runner.arena_of.cache_clear()
    job = maker(tiny)
    return job, accuracy.Reference(job, maker.trains)


def test_job(timer, name, contender, pass_):
    maker = MAKERS[name]
    brief, rival = maker.group == "functions", not contender.startswith(OURS)
    tiny = timer.options.tiny and not brief
    timer.describe(maker.group, name, contender, pass_, sizes=maker.sizes(tiny))
    job, reference = prepared(maker, tiny)
    function, compiled = contenders(maker, job).get(contender), contender.endswith("compiled")
    if function is None:  # a rival for small sizes only
        timer.leave_out("slow")
    if contender == "naive":
        timer.require_room(NAIVE_COPIES * torch.complex64.itemsize * job.stored)
        if DEVICE == "cpu" and job.stored > NAIVE_LIMIT and not timer.options.all_rivals:
            timer.leave_out("slow")
    if compiled:
        function = timer.compile(function, fullgraph=False)  # `unique` and `nonzero` break the graph
    step = functools.partial(reference.step, function)

    def inspect(results):
        return reference.errors(results, rival), meters.size_of(results)

    with torch.set_grad_enabled(maker.trains):
        if brief and pass_ == FORWARD:
            return timer.time(function, budget=0.03)

        (errors, returned), peak, once = timer.warm_up(step, compiled or not rival, inspect)
        timer.record.update(errors=errors, scratch=None if peak is None else max(0, peak - returned))
        if pass_ == GRAPH:
            if meters.waits_for_gpu(step):
                timer.leave_out("waits")
            timer.time(meters.as_cuda_graph(step))
        else:
            timer.time(step if maker.trains else function, once, budget=0.05 if brief else 0.4)
    runner.assert_accurate(timer.record, "float32", rival, reference)


@pytest.mark.attention
@pytest.mark.parametrize("contender", [OURS, "dot products"])
@pytest.mark.parametrize("sizes", [dict(B=32, L=256, D=32), dict(B=2, L=2048, D=64)], ids=["short", "long"])
def test_attention_beside_dot_products(timer, contender, sizes):
    name, sizes = f"L{sizes['L']}", dict.fromkeys(sizes, 3) if timer.options.tiny else sizes
    timer.describe("attention", name, contender, BOTH, sizes=sizes)
    with torch.device(DEVICE):
        job = blocks.against_dot_products(**sizes)[contender != OURS]
    upstream = torch.randn_like(job.ours())

    def step():
        return torch.autograd.grad(job.ours(), job.leaves, upstream)

    assert all(gradient.isfinite().all() for gradient in step())
    timer.time(step)


@pytest.mark.training
def test_peak_memory_of_a_training_step(timer):
    """The README's net, optimiser included, on a batch with no padding."""
    sizes = jobs.JOBS["text-large"].sizes(timer.options.tiny)
    timer.describe("training", "classifier", OURS, "step", sizes=sizes)
    B, L, D, G, V = sizes.values()
    with torch.device(DEVICE):
        quantum = ql.ComplexEmbeddingMixture(V, D, padding_idx=0), ql.Measurement(D, G, scaled=True)
        net = nn.Sequential(*quantum, nn.BatchNorm1d(G), nn.Linear(G, 2))
        ids, labels = workloads.word_ids(B, L, V), torch.randint(2, (B,))
    optimiser = torch.optim.Adam(net.parameters(), fused=True)

    def step():
        loss = nn.functional.cross_entropy(net(ids), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    first_loss = step()
    second_loss, peak = meters.with_peak(step)
    held = meters.size_of([*net.parameters(), *(x for state in optimiser.state.values() for x in state.values())])
    timer.record["peak"] = None if peak is None else held + peak
    timer.time(step)
    assert second_loss < first_loss
