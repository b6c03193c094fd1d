"""The spectral solver against LAPACK: on each SIMD level, and on a GPU."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch

import qlayers
from qlayers.backends import jacobi, native
from qlayers.runtime import executor
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import evaluate, hermitian, kets
from tests.native.shapes import threads

SUMS = [name for name in jacobi.OPERATIONS if name != "eigh"]
RULES = [("entropy", 1.0), ("absolute", 1.0), ("power", 0.5), ("power", 2.0), ("renyi", 0.8), ("renyi", 3.0)]
DTYPES = [torch.complex64, torch.complex128, torch.float32, torch.float64]


@pytest.fixture(params=[*native.LEVELS, "cuda"])
def place(request, monkeypatch):
    """The device, with the Jacobi solver forced on it."""
    if request.param != "cuda":
        monkeypatch.setattr(native, "level", native.LEVELS.index(request.param))
    elif not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with qlayers.use_backend("native"):
        yield "cuda" if request.param == "cuda" else "cpu"


def eigh(matrices, device):
    return [x.cpu() for x in run(OPERATIONS["eigh"], matrices.to(device))]


def assert_solved(matrices, values, vectors):
    side = matrices.shape[-1]
    peak = matrices.abs().amax((-2, -1), True).clamp_min(1e-305)
    assert vectors.dtype == matrices.dtype
    matrices, vectors = matrices.cdouble(), vectors.cdouble()
    matrices, values = torch.view_as_complex(torch.view_as_real(matrices) / peak[..., None]), values / peak[..., 0]
    close = {"rtol": 0, "atol": 4e-15 * side}
    torch.testing.assert_close(values.sort().values, torch.linalg.eigvalsh(matrices), rtol=4e-15, atol=close["atol"])
    torch.testing.assert_close((vectors * values.unsqueeze(-2)) @ vectors.mH, matrices, **close)
    torch.testing.assert_close(vectors.mH @ vectors, torch.eye(side).cdouble().expand_as(vectors), **close)


def awkward(side):
    """Matrices that are zero, diagonal, singular, clustered, graded or purely imaginary."""
    basis, ones = torch.linalg.qr(kets(side, side).cdouble())[0], torch.ones(side).double()
    steps = torch.arange(side).double()
    spectra = [ones, steps == 0, steps % 2 - 0.5, 1 + 1e-13 * steps, 1 + 1e-8 * steps, 0.1**steps]
    chain = torch.diag(ones[1:], 1).cdouble()
    plain = [torch.diag(0 * ones), torch.diag(steps), ones.expand(side, side), chain, 1j * chain]
    matrices = torch.stack([*[(basis * spectrum) @ basis.mH for spectrum in spectra], *plain])
    return (matrices + matrices.mH) / 2


def test_every_side(place):
    for side in range(1, jacobi.MAX_SIDE + 1):
        matrices = torch.cat([hermitian(2, side).cdouble(), awkward(side)])
        assert_solved(matrices, *eigh(matrices, place))
        assert_solved(matrices.real, *eigh(matrices.real, place))


@pytest.mark.parametrize("side", [33, 64, 127])
@pytest.mark.parametrize("place", native.LEVELS, indirect=True)
def test_larger_sides_on_a_cpu(place, side):
    matrices = torch.cat([hermitian(2, side).cdouble(), awkward(side)])
    assert qlayers.explain(eigh, matrices, place)[0].backend == "native"
    assert_solved(matrices, *eigh(matrices, place))


def test_any_scale(place):
    scales = torch.tensor([1e-300, 1e-160, 1e-30, 1e30, 1e160, 1e307], dtype=torch.float64)
    matrices = hermitian(6, 7) * scales[:, None, None]
    assert_solved(matrices, *eigh(matrices, place))


def test_a_matrix_is_solved_alike_beside_any_others(place):
    matrices = torch.cat([hermitian(300, 6).cdouble(), awkward(6)])[torch.randperm(311)]
    matrices[1, 2, 3], matrices[2, 0, 0], matrices[3] = torch.nan, torch.inf, matrices[3] * 1e200
    with threads(3):
        values, vectors = eigh(matrices, place)
    assert values[1:3].isnan().all()
    assert vectors[1:3].isnan().all()
    for row in (0, *range(3, 311, 7)):
        assert all(map(torch.equal, eigh(matrices[row], place), (values[row], vectors[row])))


def awkward_factors(rows, columns, dtype):
    """Matrices that are singular, graded either way, clustered, or already bidiagonal with zeros on the diagonal."""
    side = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(size, side, dtype=dtype))[0] for size in (rows, columns))
    steps = torch.arange(side).double()
    spectra = [steps * 0 + 1, steps == 0, steps % 2, 1 + 1e-13 * steps, 0.1**steps, 0.001**steps]
    diagonals = [steps * 0, steps % 2, steps % 3 == 1, 0.01**steps, 0.01 ** steps.flip(0), 1e-15 + steps * 0]
    chains = [torch.diag(d.double()) + torch.diag(e[1:].double(), 1) for d in diagonals for e in (spectra[0], d)]
    chains = [torch.nn.functional.pad(x, (0, columns - side, 0, rows - side)) for m in chains for x in (m, m.T)]
    return torch.stack([*[(left * spectrum) @ right.mH for spectrum in spectra], *chains])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_singular_values_of_awkward_matrices(place, dtype):
    for rows, columns in [(1, 3), (2, 2), (4, 4), (5, 9), (11, 6), (19, 19), (32, 32)]:
        x = awkward_factors(rows, columns, dtype)
        (norm, polar), _ = evaluate(lambda x: run(OPERATIONS["nuclear_norm"], x), [x], torch.ones(len(x)), place)
        values = torch.linalg.svdvals(x)
        allowed = 2e-15 * rows * values[:, 0]
        assert ((norm - values.sum(-1)).abs() <= allowed).all()
        # A subgradient has the norm as its inner product with the matrix, and no singular value above one.
        assert (((polar.conj() * x).real.sum((1, 2)) - norm).abs() <= 4 * rows * allowed).all()
        assert torch.linalg.svdvals(polar).max() < 1.2
        alone = torch.stack([run(OPERATIONS["nuclear_norm"], matrix.to(place)).cpu() for matrix in x])
        assert torch.equal(alone, norm)


def calls(kind, side, dtype):
    """The arguments of an operation in each of its modes, for five matrices."""

    def draw(rows, columns):
        return torch.randn(5, rows, columns, dtype=dtype)

    if kind == "nuclear_norm":
        short, exact = (side + 1) // 2, dtype.to_real() == torch.float64
        return [[draw(short, side)], [draw(side, short)]] + [[draw(side, short) @ draw(short, side)]] * exact
    if kind == "spectral_sum":
        x = draw(side, 2 * side)
        return [[draw(side, side) if rule == "absolute" else x @ x.mH / side, rule, alpha] for rule, alpha in RULES]
    found = []
    for x in draw(side, side + 3), draw(side + 3, side).mT.contiguous().mH:
        weights = torch.rand(x.shape[:2], dtype=dtype.to_real())
        weights[2, -1] = weights[3] = x[4, 0] = 0
        found += [[x, given, *rule] for given in (None, weights) for rule in RULES]
    return found


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", SUMS)
def test_fused_sums_match_the_formula_and_torch(place, kind, dtype):
    record, tolerance = OPERATIONS[kind], 1e-6 if dtype.to_real() == torch.float32 else 1e-11
    close = {"rtol": tolerance, "atol": tolerance}
    for side in (1, 2, 5, 16, 32):
        for arguments in calls(kind, side, dtype)[:: 1 if side < 16 else 5]:
            arguments[0][0] = 0
            found, upstream = evaluate(partial(run, record), arguments, device=place)
            moved = [x.to(place) if torch.is_tensor(x) else x for x in arguments]
            assert torch.equal(run(record, *moved).cpu(), found[0])  # with no eigenvectors
            with qlayers.use_backend("reference"):
                torch.testing.assert_close(found, evaluate(partial(run, record), arguments, upstream)[0], **close)
            if place == "cpu" and native.level == 0:
                with too_large_for_the_solver():
                    torch.testing.assert_close(found, evaluate(partial(run, record), arguments, upstream)[0], **close)
                    torch.testing.assert_close(found[0], run(record, *arguments), **close)


@contextlib.contextmanager
def too_large_for_the_solver():
    executor.forget()
    with mock.patch.object(jacobi, "refusal", lambda *_: "too large"):
        yield
    executor.forget()
