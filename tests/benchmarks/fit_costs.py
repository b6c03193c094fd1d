"""Fit the rates of `qlayers/planning/cost_model.py` on this device, and print its rows.

python -m tests.benchmarks.fit_costs [--reference] [--seconds S] [--shapes N] [OPERATION ...]
"""

import argparse
import contextlib
import functools
import math
import random
import time

import numpy
import torch
from scipy.optimize import nnls

import qlayers
from qlayers.planning.cost_model import RATES, work_of
from qlayers.runtime import executor, programs
from qlayers.runtime.record import OPERATIONS, as_tuple
from qlayers.runtime.sizes import bucket
from tests.benchmarks import workers
from tests.benchmarks.meters import DEVICE, seconds, seconds_on_gpu

LARGEST = {"batch": 4096, "tokens": 256, "dim": 512, "operators": 1024, "features": 2048, "rows": 4096}
LARGEST |= {"positions": 32, "other_tokens": 32, "branches": 4, "windows": 4, "entries": 2**22}
MOST_WORK = 3e10 if DEVICE == "cuda" else 1e9
MOST_OPERANDS = 10**7  # entries, which are drawn on the CPU
FEWEST_SHAPES = 10  # for five rates
SHARE_FOR_COMPILING = 0.6  # of the time allowed
EQUATIONS = ("abc,ac*->ab", "ab,a->ab", "abc->acb", "b->ab", "ab,ac->abc", "abc,ab->ac", "ab,ab*->ab")


def random_size(largest):
    """One from which plans are made, so that their work is that of the call."""
    return bucket(round(largest ** random.random()))


def random_call(operation):
    """Sizes, options and dtypes. Optional masks are left out, and half of the calls are real where they can be."""
    axes = {axis for operand in operation.operands.values() for axis in operand.axes.split() if axis.isidentifier()}
    sizes = {name: random_size(LARGEST.get(name, 64)) for name in ("batch", *sorted(axes))}
    if DEVICE == "cuda" and "dim" in sizes:  # each new dimension compiles the kernels again
        sizes["dim"] = random.choice([16, 64, 256])
    options = {name: values[0] for name, values in operation.options.items()}
    pairs = zip(operation.sample_dtypes(tuple(options.values())), operation.operands.values(), strict=True)
    dtypes = [None if dtype == torch.bool and operand.optional else dtype for dtype, operand in pairs]
    real = [torch.float32 if dtype == torch.complex64 else dtype for dtype in dtypes]
    if random.random() < 0.5 and operation.has_kernels_for(real):
        dtypes = real
        options |= {"dtype": "float32"} if "dtype" in options and operation.name != "convert_hermitian" else {}
    if operation.shapes is not None:
        equation = random.choice(EQUATIONS if operation.name == "einsum" else operation.options["equation"])
        letters = len(set(equation) & set("abcd"))
        options |= {"equation": equation, "sizes": tuple(random_size(1024) for _ in range(letters))}
        dtypes = [dtypes[0], dtypes[1] if "," in equation else None]
    return *operation.fit(sizes, tuple(options.values())), dtypes


def work_at(operation, sizes, options, dtypes):
    shapes = operation.sample_shapes(sizes, options)
    operands = [x and torch.empty(shape, dtype=x, device="meta") for x, shape in zip(dtypes, shapes, strict=True)]
    program = functools.partial(programs.execute, executor.LENIENT)
    return work_of(programs.plan_of(program, operation.name, *operands, *options).forward[0])


def affordable_call(operation):
    while True:
        call = random_call(operation)
        work = work_at(operation, *call)
        entries = sum(map(math.prod, operation.sample_shapes(*call[:2])))
        amount = max(work.multiply_adds, 100 * work.entries, 100 * work.shared_entries, 100 * entries)
        if amount < MOST_WORK and entries < MOST_OPERANDS:
            return call


def nanoseconds(name, sizes, options, dtypes):
    """Of a forward and backward pass: the time of the device, which on a CPU is all of it, and the whole time."""
    operation = OPERATIONS[name]
    operands = [x if x is None else x.to(DEVICE) for x in operation.sample(sizes, options, dtypes)]
    leaves = [x.requires_grad_() for x in operands if x is not None and (x.is_floating_point() or x.is_complex())]

    def step():
        result = as_tuple(programs.run(operation, *operands, *options))[0]
        torch.autograd.grad(result, leaves, result.detach(), allow_unused=True)

    whole = min(seconds(step) for _ in range(5))
    return 1e9 * (seconds_on_gpu(step, whole) if DEVICE == "cuda" else whole), 1e9 * whole


def fit(works, times, overhead, one_call=None):
    """The rates with the least relative error, and the factor within which nine estimates of ten then lie."""
    works, times = numpy.array(works, dtype=float), numpy.array(times)
    scale = works.max(0).clip(1)
    rates = nnls(works / scale / times[:, None], numpy.ones(len(times)))[0] / scale
    spread = numpy.exp(numpy.quantile(numpy.abs(numpy.log(works @ rates / times)), 0.9))
    rates[-1] = max((one_call or rates[-1]) - overhead, overhead / 50)  # a stage does not pay for entering the plan
    return rates, spread


def row(name, samples, overhead):
    if len(samples) < FEWEST_SHAPES:
        return f"    # {name}: only {len(samples)} shapes were timed; allow more --seconds"
    works, times, whole_times = zip(*samples, strict=True)
    # On a GPU a stage costs its launches, which is what the host spends on the smallest call.
    rates, spread = fit(works, times, overhead, min(whole_times) if DEVICE == "cuda" else None)
    listed = ", ".join(f"{rate:.2g}" for rate in rates)
    return f'    "{name}": Work({listed}),  # within {spread:.1f} on {len(samples)} shapes'


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operations", nargs="*", metavar="OPERATION", default=[x for x in RATES["CPU"] if x])
    parser.add_argument("--reference", action="store_true", help="fit the formulas, and not the kernels")
    parser.add_argument("--seconds", type=float, default=50, help="stop after this long, and fit what was timed")
    parser.add_argument("--shapes", type=int, default=40 if DEVICE == "cuda" else 100, help="for each operation")
    parser.add_argument("--compilers", type=int, default=workers.COMPILERS, help="first compile in this many processes")
    options = parser.parse_args(arguments)
    deadline, samples = time.monotonic() + options.seconds, {name: [] for name in options.operations}
    random.seed(0)
    # The operations take turns, so that each has had its share whenever time runs out.
    calls = ((name, *affordable_call(OPERATIONS[name])) for _ in range(options.shapes) for name in samples)
    if options.compilers and not options.reference:
        calls = workers.rehearse(nanoseconds, list(calls), options.compilers, SHARE_FOR_COMPILING * options.seconds)
    with qlayers.use_backend("reference") if options.reference else contextlib.nullcontext():
        overhead = min(nanoseconds("add", {"batch": 1, "entries": 2}, (), None)[1] for _ in range(50))
        for name, *call in calls:
            if time.monotonic() > deadline:
                break
            samples[name].append((work_at(OPERATIONS[name], *call), *nanoseconds(name, *call)))
    print(*(row(name, found, overhead) for name, found in samples.items()), sep="\n")


if __name__ == "__main__":
    main()
