"""Launches and host time of each benchmark's step on a GPU, beside its rivals' launches. It needs no GPU.

    python -m tests.kernels.host_cost [JOB ...]

CPU tensors take the GPU's way through qlayers, and the stand-in driver runs nothing. Each operation of torch counts as
one launch, on both sides, although a sort is several. Host time leaves out what those operations and the driver take.
"""

import argparse
import contextlib
import ctypes
import functools
import time
from collections import Counter
from unittest import mock

import torch
from torch.autograd.profiler_legacy import profile

import qlayers
from qlayers import _torch
from qlayers.backends import jacobi, native
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch
from qlayers.runtime import dispatch, jobs, plan
from tests.benchmarks.blocks import JOBS as WHOLE_JOBS
from tests.benchmarks.cases import NINE
from tests.kernels.ahead_of_time import stand_in

_NO_KERNEL = ("empty", "new_empty", "resize_", "_unsafe_view", "lift_fresh", "detach_")


def _workload(case):
    """A job is what gets a gradient, our call, and the eager rivals' by name."""
    inputs = [x.requires_grad_(x.is_floating_point()) for x in case.workload.inputs()]
    formulas = {name: x.formula for name, x in case.workload.rivals.items() if name != "naive" and not x.compiled}
    rivals = formulas or {"naive": case.workload.rivals["naive"].formula}
    calls = {name: functools.partial(formula, *inputs) for name, formula in rivals.items()}
    return inputs, functools.partial(case.workload.ours, *inputs), calls


def _whole(maker):
    job = maker()
    return job.leaves if maker.trains else [], job.ours, job.rivals


JOBS = {name: functools.partial(_workload, case) for name, case in NINE.items()}
JOBS |= {name: functools.partial(_whole, maker) for name, maker in WHOLE_JOBS.items()}


@contextlib.contextmanager
def as_on_a_gpu(driver):
    true, assert_async = torch.tensor(True), _torch.assert_async
    with (
        mock.patch.object(torch.Tensor, "is_cpu", False, create=True),
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.object(_torch, "assert_async", lambda _, message: assert_async(true, message)),
        mock.patch.object(backend, "obstacle", lambda *_: None),
        mock.patch.object(
            native, "obstacle", lambda _, name=None: None if name in jacobi.OPERATIONS else "not on GPUs"
        ),
        mock.patch.object(jacobi, "solve", lambda name, _: driver.launches.append(name)),
        mock.patch.object(dispatch, "_warn", lambda *_: None),
        mock.patch.object(plan, "kind_of", lambda _: "data-centre GPU"),
        qlayers.use_backend("triton"),
    ):
        yield


def _stepper(leaves, call):
    with torch.set_grad_enabled(bool(leaves)):
        output = call()
    upstream = torch.ones(output.shape, dtype=output.dtype)
    return (lambda: torch.autograd.grad(call(), leaves, upstream)) if leaves else torch.no_grad()(call)


def _is_kernel(event):
    """Whether an event is an operation of its own that computes something, as opposed to a view or a composite."""
    space, _, name = event.name.partition("::")
    if space != "aten" or name.startswith(_NO_KERNEL) or not hasattr(torch.ops.aten, name):
        return False
    overloads = [getattr(getattr(torch.ops.aten, name), x) for x in getattr(torch.ops.aten, name).overloads()]
    real = [x for x in overloads if torch._C._dispatch_has_kernel(x.name())]
    composite = [x.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd) for x in real]
    return not (all(composite) or any(x.is_view for x in real))


def torch_kernels(step):
    """The names of the operations that torch runs in a step, and the microseconds that they take."""
    with profile() as profiler:
        step()
    found, waiting = [], [event for event in profiler.function_events if event.cpu_parent is None]
    while waiting:
        event = waiting.pop()
        if _is_kernel(event):
            found.append(event)
        else:
            waiting += event.cpu_children
    return [event.name.removeprefix("aten::") for event in found], sum(event.cpu_time_total for event in found)


def microseconds(step, before=lambda: None, seconds=0.3):
    """The tenth percentile, which a busy machine disturbs least."""
    times = []
    while len(times) < 3 or sum(times) < seconds:
        before()
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return 1e6 * sorted(times)[len(times) // 10]


def cost(job, driver, rivals=True):
    leaves, ours, others = job()
    with as_on_a_gpu(driver):
        step = _stepper(leaves, ours)
        step()
        driver.launches.clear()
        kernels, _ = torch_kernels(step)
        found = {"launches": len(driver.launches) + len(kernels), "torch's": Counter(kernels)}
        with driver.idle():
            theirs = min(torch_kernels(step)[1] for _ in range(2))
            for label, before in ("host µs", lambda: None), ("at a new length", jobs.remembered.clear):
                own = microseconds(step, before) - theirs
                found[label] = round(own) if own > theirs / 4 else "lost in torch's"
    counts = {name: len(torch_kernels(_stepper(leaves, call))[0]) for name, call in others.items() if rivals}
    return found | {"rivals' launches": counts}


def _cell(value):
    return ", ".join(f"{name} {count}" for name, count in value.items()) if isinstance(value, dict) else str(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--only-qlayers", action="store_true", help="run no rival")
    arguments = parser.parse_args()
    if launch.INTERPRETED:
        parser.error("unset TRITON_INTERPRET")
    for setting, value in (-4, 0), (-1, 2**31 - 1):  # no mmap and no trimming: a GPU's allocator keeps its memory too
        ctypes.CDLL(None).mallopt(setting, value)
    driver = stand_in(90)
    for number, name in enumerate(arguments.jobs or JOBS):
        row = {"job": name} | cost(JOBS[name], driver, not arguments.only_qlayers)
        for cells in [row, ["---"] * len(row), row.values()][2 * bool(number) :]:
            print("|", " | ".join(map(_cell, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
