"""Run one job in one way: check each contender, measure its memory, and time them all in turns."""

import contextlib
import functools

import torch

import qlayers
from tests.benchmarks import accuracy, meters
from tests.benchmarks.jobs import DEVICE
from tests.benchmarks.suite import JOBS, WAYS

OURS, NAIVE, PENNYLANE = "qlayers", "naive", "PennyLane"
BYSTANDERS = (NAIVE, PENNYLANE)  # they are shown beside the rivals, but a ratio is never against them
NAIVE_LIMIT = 10**9 if DEVICE == "cuda" else 10**8  # stored numbers; more take many seconds a call, or do not fit


def contenders(job, group, way, compiler):
    found = {OURS: job.ours, **job.rivals}
    if way.backend is None and way.trains and group != "tiny":  # the others would take an hour to compile
        for name, rival in (job.rivals if job.compiled is None else job.compiled).items():
            found[f"{name} compiled"] = torch.compile(rival, dynamic=False, backend=compiler)
    if way == WAYS["eager"]:
        found |= {NAIVE: job.naive if job.stored <= NAIVE_LIMIT else None, PENNYLANE: job.pennylane}
    return {name: function for name, function in found.items() if function}


def with_optimiser(step, leaves, sparse):
    """Follow a step with Adam, as a net's training does."""
    if sparse:
        optimiser = torch.optim.SparseAdam(leaves, 1e-5)
    else:
        optimiser = torch.optim.Adam(leaves, 1e-5, fused=True, capturable=DEVICE == "cuda")

    def train():
        for leaf, gradient in zip(leaves, step()[1:], strict=True):
            leaf.grad = gradient
        optimiser.step()
        optimiser.zero_grad()

    return train


@contextlib.contextmanager
def _conditions(way, trains):
    with (
        torch.set_grad_enabled(trains),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024),
        qlayers.use_backend(way.backend) if way.backend else contextlib.nullcontext(),
    ):
        yield


def _examine(name, step, judge):
    """Check a contender's first results, then measure the memory that a warm step needs beyond what it returns."""
    if fault := judge.fault(step(), rival=name != OURS):
        return {"fault": fault}
    if name in BYSTANDERS:
        return {}
    results, peak = meters.with_peak(step)
    return {"scratch": None if peak is None else max(0, peak - meters.size_of(results))}


def run(way_name, job_name, seconds, tiny=False):
    """Return a record for each contender: its time and scratch memory, or its fault."""
    way, maker = WAYS[way_name], JOBS[job_name]
    job, trains = maker(tiny, way.batches), maker.trains and way.trains
    records, steps = {}, {}
    with _conditions(way, trains):
        judge = accuracy.Judge(job, trains, exact=tiny or (way.batches == 1 and maker.group != "calls"))
        for name, function in contenders(job, maker.group, way, "eager" if tiny else "inductor").items():
            step = functools.partial(judge.step, function)
            try:
                records[name] = _examine(name, step, judge)
            except Exception as problem:  # a rival may not fit in memory, or may fail to compile
                if name == OURS:
                    raise
                records[name] = {"left_out": f"it raised {type(problem).__name__}"}
            if not records[name].keys() & {"fault", "left_out"}:
                steps[name] = step if trains else function
        if trains and maker.group == "nets":
            sparse = judge.answers[1].is_sparse
            steps = {name: with_optimiser(step, job.leaves, sparse) for name, step in steps.items()}
        for name, step in steps.items() if way.captures else ():
            step()  # an optimiser makes its state in its first step
            records[name]["captured"] = DEVICE == "cuda" and not meters.waits_for_gpu(step)
            steps[name] = meters.as_cuda_graph(step) if records[name]["captured"] else step
        times = {name: meters.median_seconds(steps.pop(name), seconds / 10) for name in BYSTANDERS if name in steps}
        times |= meters.take_turns(steps, seconds)
    return {name: record | ({"seconds": times[name]} if name in times else {}) for name, record in records.items()}


def warm_up(way_name, job_name, tiny=False):
    """Fill the caches that inductor and Triton keep on disk."""
    way, maker = WAYS[way_name], JOBS[job_name]
    job, trains = maker(tiny, way.batches), maker.trains and way.trains
    with _conditions(way, trains):
        judge = accuracy.Judge(job, trains, exact=False)
        for name, function in contenders(job, maker.group, way, "eager" if tiny else "inductor").items():
            if name.endswith("compiled"):
                judge.step(function)
