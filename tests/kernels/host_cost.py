"""Launches and host time of each benchmark's step on a GPU, beside its rivals' launches. It needs no GPU.

    python -m tests.kernels.host_cost [--only-qlayers] [--names] [JOB ...]

CPU tensors take the GPU's route through qlayers, and no kernel is compiled or run. Each operator of torch counts as one
launch on both sides, although a sort is several. Host time is this thread's CPU time. It includes autograd and a stub
for each of torch's operators, and leaves out Triton's C launcher and the driver.
"""

import argparse
import ctypes
import time
from collections import Counter

import torch
from torch.autograd.profiler_legacy import profile

from qlayers.runtime import executor
from qlayers.runtime.replay import RUNS_BEFORE_RECORDING
from tests.benchmarks.blocks import JOBS
from tests.kernels.mock_gpu import as_on_a_gpu, torch_kernels


def stepper(leaves, call):
    """The forward and backward pass, or only the forward pass if nothing gets a gradient."""
    if not leaves:
        return torch.no_grad()(call)
    upstream = []

    def step():
        output = call()
        if not upstream:
            upstream.append(torch.empty(output.shape, dtype=output.dtype))
            upstream[0].numpy().fill(1)  # which no count sees
        return torch.autograd.grad(output, leaves, upstream)

    return step


def rival_launches(step):
    """A rival really runs, since its shapes may depend on values."""
    names = {f"aten::{operator.overloadpacket.__name__}" for operator in torch_kernels()}
    with profile() as profiler:
        step()
    count, waiting = 0, [event for event in profiler.function_events if event.cpu_parent is None]
    while waiting:
        event = waiting.pop()
        if event.name in names:
            count += 1
        else:
            waiting += event.cpu_children
    return count


def microseconds(step, before=lambda: None, seconds=0.15):
    """The tenth percentile, which a busy machine disturbs least."""
    times = []
    while len(times) < 10 or sum(times) < seconds:
        before()
        start = time.thread_time()
        step()
        times.append(time.thread_time() - start)
    return round(1e6 * sorted(times)[len(times) // 10])


def _forget_sizes():
    """Plans stay, as they do when a length is new but its bucket is not."""
    for cache in executor.caches:
        cache.cache_clear()


def cost(maker, rivals=True, names=False):
    job = maker()
    leaves = job.leaves if maker.trains else []
    with as_on_a_gpu() as log:
        step = stepper(leaves, job.ours)
        for _ in range(RUNS_BEFORE_RECORDING + 3):
            log.clear()
            step()
        launches = log.copy()
        times = {"host µs": microseconds(step), "at a new length": microseconds(step, _forget_sizes)}
    of_torch = [name for name in launches if not name.endswith("_kernel")]
    found = {"launches": len(launches), "torch calls": len(of_torch)}
    if rivals:
        counts = {name: rival_launches(stepper(leaves, call)) for name, call in job.rivals.items()}
        found |= {"rivals' launches": counts, "more than a rival": "yes" * (len(launches) > min(counts.values()))}
    return found | times | ({"in order": " ".join(launches)} if names else {"torch's": Counter(of_torch)})


def _cell(value):
    return ", ".join(f"{name} {count}" for name, count in value.items()) if isinstance(value, dict) else str(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--only-qlayers", action="store_true", help="run no rival")
    parser.add_argument("--names", action="store_true", help="list every launch")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("the jobs must be made on the CPU; set CUDA_VISIBLE_DEVICES to an empty string")
    for setting, value in (-4, 0), (-1, 2**31 - 1):  # no mmap and no trimming: a GPU's allocator keeps its memory too
        ctypes.CDLL(None).mallopt(setting, value)
    for number, name in enumerate(arguments.jobs or JOBS):
        row = {"job": name} | cost(JOBS[name], not arguments.only_qlayers, arguments.names)
        for cells in [row, ["---"] * len(row), row.values()][2 * bool(number) :]:
            print("|", " | ".join(map(_cell, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
