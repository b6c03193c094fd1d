"""Each SIMD level, at sizes that cross the block, band and thread boundaries of the kernels."""

import pytest
import torch

from qlayers import functional as F
from qlayers.runtime.programs import run
from tests.contract.harness import evaluate
from tests.native.shapes import OPERATIONS, threads
from tests.records import REAL, check, make

# operation, B, L, D, G
LARGE = [
    ("polar", 50, 9, 131, 0),
    ("embedding", 3, 900, 67, 4),
    ("superpose", 3, 700, 67, 0),
    ("embedding_bag", 9, 300, 67, 300),
    ("embedding_bag", 2, 900, 35, 1),
    ("matmul", 1, 700, 131, 300),
    ("matmul", 300, 9, 17, 5),
    ("reduced_matrix", 5, 9, 67, 0),
    ("pool", 40, 300, 131, 50),
    ("pool_segments", 9, 2000, 67, 300),
    ("pool_max", 30, 5, 131, 20),
    ("measure_max", 40, 21, 19, 70),
    ("measure_max", 1, 700, 2, 35),
    ("mixture_matrix", 1, 140, 601, 0),
    ("mixture_matrix", 13, 9, 67, 0),
    ("mixture_matrix", 1, 7, 403, 0),
    ("measure_kets", 3, 450, 35, 530),
    ("measure_kets", 1, 1300, 99, 7),
    ("measure_kets", 101, 1, 531, 19),
    ("measure_kets", 2, 3, 5000, 5),
    ("measure_kets", 3, 300, 131, 1),
    ("measure_kets", 9, 5, 67, 4),
    ("measure_kets_via_matrix", 610, 5, 19, 270),
    ("measure_kets_via_matrix", 1, 300, 131, 35),
    ("measure_product", 650, 19, 31, 35),
    ("measure_sites", 70, 300, 2, 21),
    ("measure_sites", 9, 37, 16, 130),
    ("measure_product", 7, 300, 2, 300),
    ("measure_matrix_projectors", 3, 1, 271, 19),
    ("measure_matrix_projectors", 90, 1, 37, 5),
    ("measure_matrix_projectors", 300, 1, 23, 530),
    ("measure_matrix_projectors", 600, 1, 90, 3),
    ("measure_matrix_matvec", 1, 1, 271, 300),
    ("measure_matrix_matvec", 9, 1, 35, 19),
    ("measure_matrix_matvec", 2, 1, 403, 3),
]
PRODUCTS = (
    "mixture_matrix",
    "measure_kets",
    "measure_kets_via_matrix",
    "measure_product",
    "measure_matrix_projectors",
    "measure_matrix_matvec",
)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("case", LARGE, ids=str)
def test_large(level, case, count):
    with threads(count):
        check(*make(*case))


@pytest.mark.parametrize("case", [case for case in LARGE if case[0] in REAL], ids=str)
def test_large_and_real(level, case):
    with threads(3):
        check(*make(*case, real=True))


@pytest.mark.parametrize("operation", [name for name in OPERATIONS if name in REAL])
def test_every_remainder_of_a_real_vector(level, operation):
    for size in range(2, 35, 3):
        check(*make(operation, 2, 3, size + 1, 36 - size, "norm" if size % 2 else "given", real=True))


@pytest.mark.parametrize("operation", ["mixture_overlap", "mixture_product_diagonal"])
def test_given_weights_of_many_short_kets(level, operation):
    check(*make(operation, 37, 3, 5, 4, "given"))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_every_remainder_of_a_vector(level, operation):
    for size in range(1, 35, 3 if operation != "superpose" else 1):
        check(*make(operation, 2, 3, size + 1, size + 2, "norm" if size % 2 else "trace"))


@pytest.mark.parametrize("case", [case for case in LARGE if case[0] in PRODUCTS], ids=str)
def test_bfloat16_products(case):
    record, operands, options = make(*case)

    def fused(*tensors):
        return run(record, *tensors, *options)

    expected, upstream = evaluate(fused, operands)
    found, _ = evaluate(torch.autocast("cpu", torch.bfloat16)(fused), operands, upstream)
    for rough, exact in zip(found, expected, strict=True):
        assert (rough - exact).norm() <= 2 * torch.finfo(torch.bfloat16).eps * exact.norm()


@pytest.mark.parametrize("case", LARGE, ids=str)
def test_threads_repeat_bit_for_bit(case):
    def results():
        torch.manual_seed(1)
        return check(*make(*case))

    with threads(3):
        assert all(map(torch.equal, results(), results()))


def test_sine_and_cosine(level):
    phases = torch.cat([torch.linspace(-limit, limit, 20001) for limit in (4, 300, 12000, 1e5)])
    error = F.polar(torch.ones(1), phases) - torch.exp(1j * phases.double())
    assert error.abs().max() < 4e-7
    assert F.polar(torch.ones(3), torch.tensor([torch.inf, torch.nan, 0]))[:2].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_value_is_read_and_rounded_as_torch_does(level, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype).requires_grad_()
    kets = F.polar(values, torch.zeros_like(values))
    torch.testing.assert_close(kets.real, values.float(), rtol=0, atol=0, equal_nan=True)
    ordered = values.detach().float().nan_to_num().sort().values
    upstream = torch.where(torch.rand(2**16) < 0.5, ordered / 2 + ordered.roll(1) / 2, ordered * torch.rand(2**16) * 3)
    (gradient,) = torch.autograd.grad(kets, values, torch.complex(upstream, torch.zeros_like(upstream)))
    torch.testing.assert_close(gradient, upstream.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("weighting", ["length", "trace", "norm"])
@pytest.mark.parametrize("operation", ["mixture_matrix", "measure_kets", "measure_kets_via_matrix"])
def test_few_kets_and_few_vectors_with_nan_under_the_mask(level, operation, weighting):
    record, (kets, weights, mask, *vectors), options = make(operation, 3, 4, 37, 1, weighting)
    kets[~mask] = torch.nan
    check(record, [kets, weights, mask, *vectors], options)
