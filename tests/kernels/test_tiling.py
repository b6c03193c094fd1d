"""Shapes that take several tiles, spans, terms or pieces, which the contract suite's small ones do not."""

import pytest
import torch

import qlayers as ql
from qlayers.kernels.common import chunking, launch
from qlayers.kernels.measure import projectors
from tests import records
from tests.contract.harness import evaluate
from tests.kernels.cases import DEVICE, FUNCTIONS, check, make, step
from tests.native.test_fuzz import LOOK_UPS


@pytest.fixture
def processors(request, monkeypatch):
    """How many processors the interpreter plans for. More cut the work finer. A GPU keeps its own number."""
    monkeypatch.setattr(launch, "WITHOUT_GPU", launch.Limits(abs(request.param), request.param > 0))
    launch.limits.cache_clear()
    yield
    launch.limits.cache_clear()


# A negative number of processors stands for a card with little shared memory.
SHAPES = {
    "spans": ("superpose", 2, (1, 43, 300, 0)),
    "spans with softmax": ("superpose", 2, (1, 43, 300, 0, True)),
    "wide kets": ("superpose", 2, (1, 3, 2100, 0, True)),
    "wide complex kets": ("unit", 2, (1, 2, 4100, 0)),
    "wide phases": ("polar", 2, (1, 2, 2100, 0)),
    "frequent ids": ("embedding_bag", 2, (9, 30, 40, 19, True)),
    "frequent ids, unsummed": ("embedding", 2, (9, 30, 12, 5)),
    "wide tables": ("embedding_bag", 2, (1, 4, 2100, 2)),
    "wide tables, unsummed": ("embedding", 2, (1, 2, 2100, 2)),
    "odd number of tiles": ("mixture_matrix", 2, (1, 9, 130, 0)),
    "long sequences": ("mixture_matrix", 2, (1, 300, 9, 0)),
    "gram in spans": ("mixture_matrix", 2, (1, 530, 9, 0, True)),
    "sequences across tiles, split inner axis": ("measure_kets", -8, (2, 150, 9, 3)),
    "several tiles each way": ("measure_kets", 2, (27, 5, 70, 70)),
    "whole sequences in a tile": ("measure_kets", 2, (7, 40, 5, 3, True)),
    "wide operands": ("measure_kets", 2, (1, 2, 2060, 2)),
    "many matrices": ("measure_matrix_projectors", 2, (70, 0, 9, 70)),
    "rows in spans": ("measure_matrix_projectors", 8, (2, 0, 35, 3)),
    "many operators": ("measure_matrix_matvec", 2, (1, 0, 9, 300)),
    "long factors": ("measure_product", 2, (3, 35, 33, 2)),
}


@pytest.mark.parametrize(
    ("algebra", "processors", "sizes"), SHAPES.values(), ids=SHAPES, indirect=["algebra", "processors"]
)
def test_tiling(algebra, processors, sizes):
    check(algebra, make(algebra, *sizes))


@pytest.mark.parametrize(
    "case",
    [
        ("measure_kets", 2, 70, 9, 131),
        ("measure_kets_via_matrix", 2, 3, 19, 67),
        ("measure_product", 2, 35, 33, 2),
        ("channel_scan", 1, 2, 35, 0),
    ],
    ids=str,
)
def test_real_operands_in_several_tiles(backend_triton, case):
    records.check(*records.make(*case, real=True), device=DEVICE)


@pytest.mark.parametrize("algebra", ["measure_kets"], indirect=True)
def test_more_than_a_band_of_tiles(algebra):
    inputs = make(algebra, 17, 128, 2, 65).flat()
    with ql.use_backend("triton"):
        found = FUNCTIONS[algebra](*inputs)
    with ql.use_backend("reference"):
        torch.testing.assert_close(found, FUNCTIONS[algebra](*inputs))


@pytest.mark.parametrize(("algebra", "processors"), [("measure_matrix_projectors", 1)], indirect=True)
def test_jobs_that_share_a_term(algebra, processors, monkeypatch):
    monkeypatch.setattr(projectors, "_TERM_BYTES", 0)
    check(algebra, make(algebra, 130, 0, 3, 2))


@pytest.mark.parametrize(
    "algebra",
    ["measure_kets", "measure_kets_via_matrix", "measure_product", "measure_matrix_projectors"],
    indirect=True,
)
def test_batch_in_pieces(algebra, monkeypatch):
    monkeypatch.setattr(chunking, "SCRATCH_BYTES", 1)
    check(algebra, make(algebra, 2, 3, 5, 3))


@pytest.mark.parametrize(
    "algebra",
    [
        "measure_kets",
        "measure_kets_via_matrix",
        "measure_product",
        "measure_matrix_projectors",
        "measure_matrix_matvec",
    ],
    indirect=True,
)
def test_operators_with_very_different_gradients(algebra):
    check(algebra, make(algebra, 3, 4, 5, 3), scale=torch.tensor([1e-12, 1, 1e12], device=DEVICE))


@pytest.mark.parametrize("algebra", ["measure_matrix_projectors", "measure_matrix_matvec"], indirect=True)
def test_matrices_of_very_different_sizes(algebra):
    inputs = make(algebra, 3, 0, 5, 4)
    sizes = torch.tensor([[1e-15], [1], [1e15]], device=DEVICE)
    inputs.batched[0].mul_(sizes[..., None])
    check(algebra, inputs, scale=1 / sizes)


@pytest.mark.parametrize("algebra", ["mixture_matrix", "measure_matrix_projectors"], indirect=True)
def test_matrices_are_exactly_hermitian(algebra):
    matrices = step(algebra, make(algebra, 1, 3, 19, 4), torch.randn_like)[algebra == "measure_matrix_projectors"]
    assert torch.equal(matrices, matrices.mH)


def test_sine_and_cosine_at_every_exponent():
    phase = (torch.rand(1, 160, 8, device=DEVICE) * 2 - 1) * 2.0 ** torch.arange(-32, 128, device=DEVICE)[:, None]
    kets = step("polar", make("polar", 1, 1, 1, 0)._replace(batched=[torch.ones_like(phase), phase]), torch.ones_like)[
        0
    ]
    assert (kets - torch.exp(1j * phase.double())).abs().max() < 2e-7


@pytest.mark.parametrize("look_up", LOOK_UPS.values(), ids=LOOK_UPS)
def test_ids_out_of_range_count_as_masked(look_up):
    """The layer's own check is asynchronous on a GPU, so the kernels still run on such ids."""
    tables, ids = torch.randn(2, 5, 6), torch.tensor([[1, -1, 5, 2**40, 3, -(2**50), 2**32 + 1]])
    inside = (ids >= 0) & (ids < 5)
    with ql.use_backend("triton"):
        found, upstream = evaluate(look_up, [tables, ids, None], device=DEVICE)
        expected, _ = evaluate(look_up, [tables, ids * inside, inside], upstream, DEVICE)
    assert all(map(torch.equal, found, expected))
