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
    # After a long chain a row, or the gradient of a lone weight, may be small by chance. So errors are those of
    # whole tensors, and all the lone weights count as one.
    lone = [x for x in program.tensors if x.numel() == 1 and not x.is_complex()]
    groups = [[x] for x in program.tensors if not any(x is y for y in lone)] + [lone] * bool(lone)

    def in_one_row(way):
        def run(*rows):
            pieces = {}
            for row, group in zip(rows, groups, strict=True):
                pieces |= {id(x): piece.view_as(x) for x, piece in zip(group, row.chunk(len(group), 1), strict=True)}
            return program.way(way)(*[pieces[id(x)] for x in program.tensors]).reshape(1, -1)

        return run

    rows = [torch.cat([x.reshape(1, -1) for x in group], 1) for group in groups]
    for costs in contextlib.nullcontext(), planned_for("data-centre GPU"), at_random(seed), at_random(-seed):
        with costs:
            agree(in_one_row("ours"), in_one_row("dense"), *rows)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="reads the resident memory on Linux")
@pytest.mark.parametrize("seed", range(20))
def test_the_peak_memory_is_near_that_of_the_cheaper_plain_formula(seed):
    program = Program(seed, [(4, 32), (16, 8), (2, 128)], [(4, 8), (8, 8), (8, 16)], [1, 4, 40, 200], 2**20)

    def peak(way):
        return min(with_peak(lambda: evaluate(program.way(way), program.tensors))[1] for _ in range(2))

    least = min(peak(way) for way in ["dense", "rows"][: 1 + program.has_rows])
    assert peak("ours") <= 2 * least + 2 * MEGABYTE, program
