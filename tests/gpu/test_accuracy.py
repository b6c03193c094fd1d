"""Real tensor cores truncate as they add, which the interpreter does not, so long sums are tested here."""

import pytest
import torch

from tests.kernels.cases import DEVICE, check, make, step

# For each product, the longest contraction that is likely to be asked of it.
LONG = [
    ("measure_kets", (4, 16, 16384, 64)),
    ("measure_kets", (4, 16, 64, 32768)),
    ("measure_kets", (512, 1024, 64, 64)),
    ("measure_kets", (2, 131072, 64, 64)),
    ("measure_kets_via_matrix", (2, 131072, 64, 64)),
    ("mixture_matrix", (2, 131072, 64, 0)),
    ("mixture_matrix", (2, 16, 4096, 0)),
    ("measure_matrix_projectors", (4, 0, 2048, 64)),
    ("measure_matrix_projectors", (4, 0, 64, 32768)),
    ("measure_matrix_projectors", (32768, 0, 64, 64)),
    ("measure_matrix_matvec", (2, 0, 4096, 64)),
    ("measure_matrix_matvec", (2, 0, 64, 32768)),
    ("measure_product", (64, 128, 128, 64)),
    ("superpose", (2, 131072, 64, 0)),
    ("superpose", (2, 16, 65536, 0)),
    ("embedding_bag", (512, 1024, 64, 16)),
    ("pool", (2, 16384, 64, 4096)),
    ("pool_segments", (64, 256, 64, 4096)),
]
BENCHMARKED = [
    ("superpose", (128, 128, 768, 0)),
    ("embedding_bag", (64, 128, 768, 30522)),
    ("mixture_matrix", (64, 5, 768, 0)),
    ("mixture_matrix", (64, 128, 768, 0)),
    ("measure_matrix_projectors", (64, 0, 768, 1400)),
    ("measure_matrix_projectors", (4096, 0, 50, 200)),
    ("measure_kets", (64, 5, 768, 1400)),
    ("measure_kets", (64, 128, 768, 1400)),
    ("measure_kets_via_matrix", (256, 64, 50, 200)),
    ("measure_product", (6400, 32, 32, 256)),
    ("norms", (64, 128, 768, 0)),
    ("pool", (64, 128, 1400, 8192)),
    ("pool_segments", (1024, 16, 64, 16384)),
    ("pool_max", (64, 60, 300, 3840)),
    ("measure_max", (64, 128, 192, 256)),
]
benchmarked = pytest.mark.parametrize(("algebra", "sizes"), BENCHMARKED, indirect=["algebra"])


@pytest.mark.parametrize(("algebra", "sizes"), LONG, indirect=["algebra"])
def test_long_contractions(algebra, sizes, sized):
    check(algebra, make(algebra, *sized(*sizes), mean=1.0))  # terms of one sign make truncation add up


@benchmarked
def test_a_full_device_is_right_and_repeats_bit_for_bit(algebra, sizes, sized):
    """A race would show as a result that moves."""
    inputs = make(algebra, *sized(*sizes))
    upstream = torch.randn_like(check(algebra, inputs)[0])
    first = step(algebra, inputs, lambda _: upstream)
    for _ in range(4):
        assert all(map(torch.equal, step(algebra, inputs, lambda _: upstream), first))


@pytest.mark.parametrize("algebra", ["mixture_matrix", "measure_kets", "measure_kets_via_matrix"], indirect=True)
@pytest.mark.parametrize("real", [False, True])
def test_padded_batches(algebra, real, sized):
    inputs = make(algebra, *sized(64, 128, 384, 1400))
    kets, _, mask = inputs.batched
    mask &= torch.arange(mask.shape[1], device=DEVICE) < torch.randint(8, 129, mask[:, :1].shape, device=DEVICE)
    kets[~mask] = torch.nan
    inputs.batched[0] = kets.real.contiguous() if real else kets
    check(algebra, inputs)


@pytest.mark.parametrize(("algebra", "sizes"), BENCHMARKED[3:8:2], indirect=["algebra"])
def test_lower_precision_when_asked(algebra, sizes, sized):
    inputs = make(algebra, *sized(*sizes))
    exact = step(algebra, inputs, torch.ones_like)[0]
    torch.set_float32_matmul_precision("high")
    try:
        assert not torch.equal(check(algebra, inputs, tolerance=5e-3)[0], exact)
    finally:
        torch.set_float32_matmul_precision("highest")
