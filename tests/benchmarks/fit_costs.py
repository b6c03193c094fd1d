"""Fit the rates of `qlayers/runtime/plan.py` on this device: python -m tests.benchmarks.fit_costs [SHAPES]"""

import random
import sys

import numpy
import torch
from scipy.optimize import nnls

from qlayers.runtime.programs import run
from qlayers.runtime.record import ALGEBRAS
from tests.benchmarks.meters import DEVICE, seconds

LARGEST = {"batch": 2048, "tokens": 512, "dim": 768, "operators": 2048}
MOST_MULTIPLY_ADDS = 3e11 if DEVICE == "cuda" else 4e9


def shapes(algebras, count):
    names = algebras.operations[0].work.__code__.co_varnames[: algebras.operations[0].work.__code__.co_argcount]
    while count:
        sizes = {name: round(2 * (LARGEST[name] / 2) ** random.random()) for name in names}
        if DEVICE == "cuda":  # each new kind of size compiles the kernels again
            sizes |= {"dim": random.choice([64, 256, 768]), "operators": -(-sizes["operators"] // 64) * 64}
        work = [operation.work(**sizes) for operation in algebras.operations]
        if max(max(x.multiply_adds, 50 * x.entries) for x in work) < MOST_MULTIPLY_ADDS:
            count -= 1
            yield sizes


def nanoseconds(operation, sizes):
    sample = [x if x is None else x.to(DEVICE) for x in operation.sample(sizes)]
    operands = [None if x.dtype == torch.bool else x.requires_grad_() for x in sample]
    leaves, options = [x for x in operands if x is not None], [values[0] for values in operation.options.values()]

    def step():
        result = run(operation, *operands, *options)
        torch.autograd.grad(result, leaves, result.detach())

    return 1e9 * min(seconds(step) for _ in range(4))


def main(count):
    random.seed(0)
    for algebras in ALGEBRAS.values():
        cases, measured, estimated = list(shapes(algebras, count)), [], []
        for operation in algebras.operations:
            times = numpy.array([nanoseconds(operation, sizes) for sizes in cases])
            work = numpy.array([operation.work(**sizes) for sizes in cases], dtype=float)
            scale = work.max(0).clip(1)
            rates = nnls(work / scale / times[:, None], numpy.ones(count))[0] / scale  # of the relative errors
            print(f'    "{operation.name}": Work({", ".join(f"{rate:.3g}" for rate in rates)}),')
            measured.append(times)
            estimated.append(work @ rates)
        lost = numpy.choose(numpy.argmin(estimated, 0), measured) / numpy.min(measured, 0)
        print(f"    # {algebras.name}: the choice takes {lost.mean():.2f} times the best, at worst {lost.max():.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
