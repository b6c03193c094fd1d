"""Sizes at which 32-bit offsets overflow, or a grid's second axis would."""

import pytest
import torch

from tests.kernels.cases import FUNCTIONS, Inputs, check, make, step

# In each, one tensor has a little over 2^31 entries.
HUGE = [
    ("polar", (4100, 256, 1024, 0)),
    ("superpose", (4100, 512, 1024, 0)),
    ("unit", (4100, 256, 1024, 0)),
    ("embedding", (4100, 256, 1024, 1000)),
    ("mixture_matrix", (1030, 5, 1024, 0)),
    ("mixture_matrix", (32800, 512, 64, 0)),
    ("measure_kets", (8200, 128, 1024, 16)),
    ("measure_kets", (8200, 128, 16, 1024)),
    ("measure_kets_via_matrix", (32800, 512, 64, 16)),
    ("measure_matrix_projectors", (4100, 0, 512, 16)),
    ("measure_matrix_matvec", (4100, 0, 512, 16)),
    ("norms", (4100, 256, 1024, 0)),
    ("pool", (2_100_000, 16, 1024, 1000)),
    ("pool_max", (16400, 64, 1024, 1000)),
    ("measure_max", (8200, 128, 256, 16)),
    ("measure_product", (1_049_000, 32, 32, 16)),
]


def require_memory(gibibytes):
    if torch.cuda.is_available() and torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.parametrize(("algebra", "sizes"), HUGE, indirect=["algebra"])
def test_past_two_to_the_31_elements(algebra, sizes, sized, monkeypatch):
    require_memory(44)
    monkeypatch.setattr(
        "qlayers.kernels.common.chunking.SCRATCH_BYTES", 2**40
    )  # or no kernel would see more than a piece
    inputs = make(algebra, *sized(*sizes))
    check(algebra, inputs, [0, 2, -2, -1])


@pytest.mark.parametrize("algebra", ["embedding_bag", "embedding"], indirect=True)
def test_tables_past_two_to_the_31_elements(algebra, sized):
    require_memory(40)
    rows, dim = sized(2_100_000, 1024)
    small = make(algebra, 3, 4, dim, 4)
    ids, *rest = small.batched
    large = Inputs([torch.nn.functional.pad(table, (0, 0, rows, 0)) for table in small.tables], [ids + rows, *rest], [])
    expected, found = (step(algebra, inputs, torch.ones_like) for inputs in (small, large))
    assert torch.equal(found[0], expected[0])
    for ours, exact in zip(found[1:3], expected[1:3], strict=True):
        assert torch.equal(ours[rows:], exact)
        assert not ours[:rows].any()


@pytest.mark.parametrize("algebra", FUNCTIONS, indirect=True)
def test_batch_over_65535(algebra, sized):
    # With fewer tokens, the gradient of the weights nearly cancels in some of so many rows, and rounding fails them.
    check(algebra, make(algebra, *sized(70_000, 16, 16, 16)))
