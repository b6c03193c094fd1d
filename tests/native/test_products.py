"""The matrix product in every layout and mix of real and complex numbers, at sizes that reach each of its kernels."""

import itertools
import random

import pytest
import torch

from qlayers.ops.linalg.matmul import MATMUL
from qlayers.ops.tensor.einsum import shapes
from qlayers.runtime.programs import run
from qlayers.runtime.record import name_of
from tests.native.shapes import threads

FIRSTS, SECONDS = ["abd", "adb", "bad", "dab", "bd", "db"], ["acd", "adc", "cad", "dac", "cd", "dc"]
# batch, rows, columns, terms
SIZES = [(3, 2, 3, 4), (2, 5, 1, 17), (2, 1, 37, 70), (2, 50, 16, 9), (2, 7, 67, 131), (1, 3, 2, 9001), (1, 900, 5, 40)]
SIZES += [(1, 6, 700, 33), (1, 70, 66, 300), (2, 3, 4, 0)]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_every_layout(level, sizes):
    draw = random.Random(str(sizes))
    for dtypes in itertools.product((torch.float32, torch.complex64), repeat=3):
        for first, second in itertools.product(FIRSTS, SECONDS):
            if (sizes[0] > 1 and "a" not in first + second) or draw.random() < 0.7:
                continue
            stars, result = draw.choices(["", "*"], k=2), draw.choice(["abc", "bac"])
            equation = f"{first}{stars[0]},{second}{stars[1]}->{result}"
            x, y = [
                torch.randn(shapes(equation, sizes)[name], dtype=dtypes[i]) for i, name in enumerate(MATMUL.operands)
            ]
            wide = [(z.conj() if stars[i] else z).to(torch.complex128) for i, z in enumerate((x, y))]
            expected = torch.einsum(f"{first},{second},a->{result}", *wide, torch.ones(sizes[0], dtype=wide[0].dtype))
            expected = expected if dtypes[2].is_complex else expected.real
            with threads(draw.choice([1, 3])):
                found = run(MATMUL, x, y, equation, sizes, name_of(dtypes[2]))
            assert (found - expected).abs().max() <= 3e-6 * sizes[3] ** 0.5, (equation, dtypes)
