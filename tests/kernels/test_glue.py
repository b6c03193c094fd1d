"""The kernels of the small operations, at the dtypes and sizes that the samples of their records lack."""

import pytest
import torch

from qlayers.backends import Call
from qlayers.backends import triton as backend
from qlayers.kernels.ops.linalg import matmul
from qlayers.ops.linalg.orthonormalize import orthonormal
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests import records
from tests.contract.harness import kets
from tests.kernels.cases import DEVICE

pytestmark = pytest.mark.usefixtures("backend_triton")
C, F, B, I = torch.complex64, torch.float32, torch.bool, torch.int64  # noqa: E741


def same(name, operands, *options, tolerance=1e-6):
    record = OPERATIONS[name]
    found = run(record, *[None if x is None else x.to(DEVICE) for x in operands], *options)
    expected = record.formula(*operands, *options)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False, equal_nan=True)


def sample(name, options, dtypes=None, **sizes):
    return OPERATIONS[name].sample({"batch": 1} | sizes, options, dtypes)


EQUATIONS = {
    "transposed": ("abc*->cab", (7, 9, 11), 1.0, "complex64", C, None),
    "real times complex": ("a,ab*->ab", (31, 19), 2.0, "complex64", F, C),
    "complex times real": ("ab*,b->a", (140, 3), 1.0, "complex64", C, F),
    "made complex": ("a->a", (5,), 1.0, "complex64", F, None),
    "over the batch": ("ab,ab->b", (70, 19), 1.0, "float32", F, F),
    "long rows": ("ab,ab*->a", (2, 600), 1.0, "float32", C, C),
    "in spans": ("ab->b", (1100, 4), 0.5, "complex64", C, None),
    "two summed axes": ("abc,cb->a", (3, 6, 7), 1.0, "complex64", C, C),
    "empty sum": ("ab->a", (3, 0), 1.0, "float32", F, None),
    "empty result": ("ab->a", (0, 3), 1.0, "float32", F, None),
    "eight axes": ("abcdebfg,gh->fahdca", (2,) * 8, 1.0, "complex64", C, F),
    "nine axes": ("abcdefghi->igeca", (2,) * 9, 1.0, "complex64", C, None),
}


@pytest.mark.parametrize("case", EQUATIONS.values(), ids=EQUATIONS)
def test_einsum(case):
    records.check(OPERATIONS["einsum"], sample("einsum", case[:4], case[4:]), case[:4], device=DEVICE)


@pytest.mark.parametrize(
    ("equation", "dtype", "first", "second"),
    [
        ("ab->a", "bool", B, None),
        ("ab->ba", "float32", B, None),
        ("b->ab", "int64", I, None),
        ("ab,b->a", "float32", B, F),
    ],
)
def test_einsum_of_masks_and_picks(equation, dtype, first, second):
    options = equation, (9, 256), 1.0, dtype
    values, other = sample("einsum", options, (first, second))
    values[0] = 0
    same("einsum", [values * (2**40 + 1) if first is I else values, other], *options, tolerance=1e-5 if second else 0)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("equation", "sizes", "dtype", "first", "second"),
    [
        ("adb*,cd->abc", (2, 35, 17, 19), "complex64", C, C),
        ("bd,adc->abc", (2, 17, 3, 5), "float32", F, F),
        ("abd,acd*->abc", (2, 3, 5, 4), "complex64", F, C),
        ("db*,dc->abc", (1, 2, 3, 1030), "complex64", C, F),
        ("bad*,dac->bac", (3, 17, 4, 5), "complex64", C, C),
        ("dab,cad->bac", (2, 2, 3, 1030), "float32", F, C),
        ("bd,dc->abc", (1, 2, 3, 0), "complex64", C, C),
    ],
)
def test_matmul(monkeypatch, large, equation, sizes, dtype, first, second):
    """A product that counts as large goes to cuBLAS, or if it mixes real and complex numbers is cut into spans."""
    monkeypatch.setattr(matmul, "_MOST_WORK", 0 if large else 2**40)
    if large or sizes[-1] < 100:
        options = equation, sizes, dtype
        records.check(OPERATIONS["matmul"], sample("matmul", options, (first, second)), options, device=DEVICE)


@pytest.mark.parametrize("dtype", [C, F, B, I], ids=str)
def test_select(dtype):
    values, mask = sample("select", (), (dtype, B), batch=70, features=9)
    same("select", [values if dtype in (B, I) else values.masked_fill(~mask[:, None], torch.nan), mask], tolerance=0)


@pytest.mark.parametrize(("start", "length", "pads"), [(0, 3, False), (4, 9, False), (0, 11, True), (5, 7, True)])
def test_shift(start, length, pads):
    same("shift", [kets(70, 6)], start, length, pads, tolerance=0)


@pytest.mark.parametrize(("source", "dtype"), [(F, "float64"), (F, "float16"), (torch.bfloat16, "float32")], ids=str)
def test_cast(source, dtype):
    same("cast", [torch.randn(3, 200).to(source)], dtype, tolerance=0)


@pytest.mark.parametrize(
    "options",
    [("range", 30, 19, "int64"), ("identities", 50, 7, "complex128"), ("identities", 3, 7, "float32")],
    ids=str,
)
def test_constant(options):
    same("constant", [torch.zeros(1, dtype=I)], *options, tolerance=1e-15)


def test_what_vanishes():
    values = torch.tensor([0, 1e-39, 1e-30, 0.25, 3e38, torch.nan])
    same("reciprocal", [-values, None], 1.0)
    same("elementwise", [values], "log")
    same("elementwise", [values], "sqrt")


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("absent", [0, 1, 2])
def test_only_what_rounding_explains_is_clamped(absent, rounded):
    """The matrices are a state's diagonals, and the parts of complex observables."""
    states, observables = torch.rand(19, 20, 1) * torch.rand(19, 1, 1) / 5, torch.rand(18, 20, 40)
    values = torch.randn(19, 18) * 2e-6 + torch.randint(2, (19, 18))
    operands = [values, states, observables][: 3 - absent] + [None] * absent
    same("clamp_probabilities", operands, "any", rounded, 1.0, tolerance=0)


def test_picks():
    same("picked_rows", [torch.randint(-1, 2500, (1500,))], 2500)
    same("window_picks", [torch.randint(-1, 99, (3, 17))], (1, 4, 2), 3, 4)
    offsets = torch.randint(900, (600,)).sort().values
    same("cut_segments", [torch.randint(-1, 99, (900,)), offsets - offsets[0]], 1060, 2)


@pytest.mark.parametrize(
    "case",
    [("normalize", 1, 2, 1100, 0), ("reduced_matrix", 1, 17, 18, 0), ("matrix_product_diagonal", 2, 0, 19, 0)],
    ids=str,
)
def test_several_tiles(case):
    records.check(*records.make(*case), device=DEVICE)


@pytest.mark.parametrize("real", [False, True])
def test_the_gradient_of_a_packed_matrix_in_several_tiles(real):
    records.check(*records.make("mixture_matrix", 1, 3, 67, 0, real=real, dtype="float32"), device=DEVICE)


@pytest.mark.parametrize("shape", [(40, 40), (300, 7)])
@pytest.mark.parametrize("kind", ["plain", "ill", "rank one", "zero", "nilpotent", "uneven"])
def test_any_matrix_is_orthonormalized(shape, kind):
    matrix, (rows, dim) = kets(*shape), shape
    matrix = {
        "plain": matrix,
        "ill": (torch.linalg.qr(matrix).Q * torch.logspace(0, -4, dim)) @ torch.linalg.qr(kets(dim, dim)).Q,
        "rank one": torch.ones_like(matrix),
        "zero": 0 * matrix,
        "nilpotent": torch.eye(*shape).roll(1, 1).triu() + 0j,
        "uneven": matrix * torch.logspace(-20, 20, dim),
    }[kind].contiguous()
    given = matrix.to(DEVICE)
    call = Call(rows=rows, dim=dim, matrix=given, result=torch.empty_like(given), inverse=given.new_empty(dim, dim))
    backend.kernel("orthonormalize", {}).forward(call)
    columns, inverse = call.result.cpu().cdouble(), call.inverse.cpu().cdouble()
    torch.testing.assert_close(columns.mH @ columns, torch.eye(dim).cdouble(), rtol=0, atol=1e-6)
    assert inverse.isfinite().all()
    if kind in ("plain", "ill", "uneven"):
        exact = orthonormal(matrix.cdouble())
        assert (columns - exact).norm() <= 3 * (orthonormal(matrix) - exact).norm()
        sizes = matrix.abs().double() @ inverse.abs().mT  # of the terms, which carry the rounding of the inverse
        assert ((matrix.cdouble() @ inverse.mH - columns).abs() <= 1e-6 * (1 + sizes)).all()
