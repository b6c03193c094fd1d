"""Random chains of pools and maps: every plan gives the dense formula's numbers, and the chosen one has no cliff."""

import contextlib
import sys

import pytest
import torch

from tests.benchmarks.meters import with_peak
from tests.contract.harness import agree, evaluate
from tests.contract.programs import Program
from tests.overrule import at_random, planned_for

MEGABYTE = 2**20


def small(seed):
    return Program(seed, [(1, 1), (2, 3), (3, 5)], [(1, 2), (2, 3), (4, 4), (3, 7)], [1, 2, 5, 30], 2**14)


@pytest.mark.parametrize("seed", range(60))
def test_every_plan_gives_the_dense_formula(seed):
    program = small(seed)

    def in_one_row(way):
        """A row may be small by chance after a long chain, so the errors are those of whole tensors."""

        def run(*rows):
            return program.way(way)(*map(torch.Tensor.view_as, rows, program.tensors)).reshape(1, -1)

        return run

    for costs in contextlib.nullcontext(), planned_for("data-centre GPU"), at_random(seed), at_random(-seed):
        with costs:
            agree(in_one_row("ours"), in_one_row("dense"), *[x.reshape(1, -1) for x in program.tensors])


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads the resident memory on Linux")
@pytest.mark.parametrize("seed", range(20))
def test_the_peak_memory_is_near_that_of_the_cheaper_plain_formula(seed):
    program = Program(seed, [(4, 32), (16, 8), (2, 128)], [(4, 8), (8, 8), (8, 16)], [1, 4, 40, 200], 2**20)

    def peak(way):
        return min(with_peak(lambda: evaluate(program.way(way), program.tensors))[1] for _ in range(2))

    least = min(peak(way) for way in ["dense", "rows"][: 1 + program.has_rows])
    assert peak("ours") <= 2 * least + 2 * MEGABYTE, program
