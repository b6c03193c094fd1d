"""The Jacobi solver against LAPACK: on each SIMD level, as the CUDA kernel's code on host threads, and on a GPU."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import qlayers
from qlayers.backends import jacobi, native
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import evaluate, hermitian, kets
from tests.native.shapes import threads

HERE = Path(__file__).parent
SUMS = [name for name in jacobi.OPERATIONS if name != "eigh"]


@pytest.fixture(params=[*native.LEVELS, "cuda"])
def place(request, monkeypatch):
    """The device, with the Jacobi solver forced on it."""
    if request.param != "cuda":
        monkeypatch.setattr(native, "level", native.LEVELS.index(request.param))
    elif not (torch.cuda.is_available() and jacobi.cuda_library()):
        pytest.skip("needs a GPU and the CUDA library")
    with qlayers.use_backend("native"):
        yield "cuda" if request.param == "cuda" else "cpu"


def eigh(matrices, device):
    return [x.cpu() for x in run(OPERATIONS["eigh"], matrices.to(device))]


def assert_solved(matrices, values, vectors):
    side = matrices.shape[-1]
    peak = matrices.abs().amax((-2, -1), True).clamp_min(1e-305)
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


def inputs(kind, side, dtype):
    if kind == "nuclear_norm":
        short = (side + 1) // 2
        low_rank = kets(5, side, short).to(dtype) @ kets(5, short, side).to(dtype)
        return [kets(5, short, side).to(dtype), kets(5, side, short).to(dtype)] + [low_rank] * (
            dtype == torch.complex128
        )
    if kind == "entanglement_entropy":
        return [kets(5, side, side + 3).to(dtype), kets(5, side + 3, side).to(dtype).mT.contiguous().mH]
    x = kets(5, side, 2 * side).to(dtype)
    return [x @ x.mH if kind in ("entropy", "root_trace") else hermitian(5, side).to(dtype)]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("kind", SUMS)
def test_fused_sums_match_the_formula(place, kind, dtype):
    tolerance = 1e-6 if dtype == torch.complex64 else 1e-11
    for x in (x for side in (1, 2, 5, 16, 32) for x in inputs(kind, side, dtype)):
        x[0] = 0
        found, upstream = evaluate(lambda x: run(OPERATIONS[kind], x), [x], device=place)
        assert torch.equal(run(OPERATIONS[kind], x.to(place)).cpu(), found[0])  # with no eigenvectors
        with qlayers.use_backend("reference"):
            expected, _ = evaluate(lambda x: run(OPERATIONS[kind], x), [x], upstream)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_cuda_library_was_built_and_answers():
    library = jacobi.cuda_library()
    assert library is not None, "nvcc is here, but the install did not build csrc/eigen/jacobi.cu"
    assert (library.qlayers_jacobi_probe(0) is None) == torch.cuda.is_available()
    too_wide = jacobi.MAX_SIDE + 1
    assert library.qlayers_jacobi(b"eigh", 1, 1, too_wide, too_wide, None, None, None, 0, None) == b"invalid argument"


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_the_cuda_kernel_on_host_threads(tmp_path):
    build = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([*build, HERE / "warp.cpp", "-o", tmp_path / "warp.so"], check=True)
    warp = ctypes.CDLL(str(tmp_path / "warp.so"))
    warp.solve.argtypes = [ctypes.c_char_p, ctypes.c_int] + [ctypes.c_longlong] * 3 + [ctypes.c_void_p] * 3

    def solve(kind, x):
        values = torch.empty(x.shape[: 2 if kind == "eigh" else 1], dtype=x.real.dtype)
        tensors = x.resolve_conj().contiguous(), values, torch.empty(x.shape, dtype=x.dtype)
        warp.solve(kind.encode(), x.dtype == torch.complex128, *x.shape, *[t.data_ptr() for t in tensors])
        return tensors[1:]

    for batch, side in ((19, 1), (19, 3), (3, 10), (1, 17)):
        matrices = hermitian(batch, side).cdouble()
        assert_solved(matrices, *solve("eigh", matrices))
    for kind in SUMS:
        for x in inputs(kind, 5, torch.complex64):
            x[1, 0, 0] = torch.nan
            expected = getattr(torch.ops.qlayers, f"{kind}_forward")(x, None, "native", True)
            torch.testing.assert_close(list(solve(kind, x)), expected, equal_nan=True)
