"""The CUDA kernel without a GPU: NVRTC compiles it, and a stand-in for the driver runs its code on host threads."""

import ctypes
import functools
import itertools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.backends import KernelFailure, cuda_driver, jacobi, native, nvrtc, sources
from qlayers.runtime import executor, programs
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import evaluate, hermitian, kets
from tests.spectra.test_jacobi import SUMS, assert_solved, calls, eigh

HERE = Path(__file__).parent
STREAM = 0x7F00_5EED_5EED
SMALL = {
    "a.cu": '#include "b/c.h"\nextern "C" __global__ void fill(int* x) { *x = N; }',
    "b/c.h": "#define N 1",
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    try:
        nvrtc.library()
    except KernelFailure as failure:
        pytest.skip(f"the kernel {failure}")
    monkeypatch.setenv("QLAYERS_CACHE", str(tmp_path))
    return tmp_path / "cuda"


@pytest.mark.parametrize(("capability", "is_complex"), [(90, True), (75, False)])
def test_the_kernel_compiles(cache, capability, is_complex):
    image = jacobi.image(capability, is_complex)
    assert image.startswith(b"\x7fELF") and b"jacobi_kernel\0" in image


def test_a_card_that_nvrtc_does_not_know(cache):
    ptx = nvrtc.build(SMALL, 990)
    assert b".entry fill" in ptx and ptx.endswith(b"\0")
    with pytest.raises(KernelFailure, match="sm_30"):
        nvrtc.build(SMALL, 30)


def test_a_build_is_kept_until_its_source_card_or_options_change(cache, monkeypatch):
    builds = [(SMALL, 80), (SMALL | {"b/c.h": "#define N 2"}, 80), (SMALL, 90), (SMALL, 80, ["-Dfill=other"])]
    images = [nvrtc.build(*arguments) for arguments in builds]
    assert len(set(images)) == len(list(cache.iterdir())) == len(builds)
    monkeypatch.setattr(nvrtc, "_compile", None)
    assert [nvrtc.build(*arguments) for arguments in builds] == images


def test_a_cache_that_is_damaged_or_cannot_be_written(cache):
    image = nvrtc.build(SMALL, 80)
    (path,) = cache.iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert nvrtc.build(SMALL, 80) == image and path.read_bytes().endswith(image)
    shutil.rmtree(cache)
    cache.touch()
    assert nvrtc.build(SMALL, 80) == image


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    path = tmp_path_factory.mktemp("driver") / "warp.so"
    build = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", f"-I{HERE.parents[1] / 'csrc'}"]
    subprocess.run([*build, HERE / "warp.cpp", "-o", path], check=True)
    return ctypes.CDLL(str(path))


@pytest.fixture
def driver(stand_in, monkeypatch, forgetful):
    """Spectra of CPU tensors take the way that they would on a GPU."""
    run, function = native.run, cuda_driver.Function
    monkeypatch.setattr(
        native,
        "run",
        lambda name, *rest: jacobi.solve(name, rest[1]) if name in jacobi.OPERATIONS else run(name, *rest),
    )
    monkeypatch.setattr(executor.Bound, "_compiled", lambda *_: None)  # as on a GPU, stages run one by one
    monkeypatch.setattr(cuda_driver, "library", lambda: stand_in)
    monkeypatch.setattr(cuda_driver, "Function", lambda image, name, _: function(image, name, 0))
    monkeypatch.setattr(jacobi, "_function", functools.cache(jacobi._function.__wrapped__))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    yield stand_in
    assert stand_in.pushed_contexts() == 0


def test_the_kernels_code_on_host_threads(driver, monkeypatch):
    monkeypatch.setattr(jacobi, "image", lambda *_: b"")
    monkeypatch.setattr(jacobi, "_MAX_BLOCKS", 2)  # so that a team takes several matrices, as in a very large batch
    for batch, side in ((39, 1), (19, 3), (3, 10), (1, 17)):
        for matrices in hermitian(batch, side).cdouble(), hermitian(batch, side).real.double():
            assert_solved(matrices, *eigh(matrices, "cpu"))
    assert ctypes.c_void_p.in_dll(driver, "last_stream").value == STREAM
    for kind, dtype in itertools.product(SUMS, (torch.complex64, torch.float64)):
        for arguments in calls(kind, 5, dtype)[:: 5 if kind == "entanglement_entropy" else 1]:
            arguments[0][1, 0, 0] = torch.nan
            solve = functools.partial(programs.run, OPERATIONS[kind])
            found, upstream = evaluate(solve, arguments)
            with monkeypatch.context() as patch:
                patch.setattr(jacobi, "solve", lambda name, call: native.extension.run(0, 1, name, False, vars(call)))
                expected = evaluate(solve, arguments, upstream)[0]
            torch.testing.assert_close(found, expected, equal_nan=True)


def test_python_gives_each_job_the_shared_memory_that_it_takes(stand_in):
    stand_in.workspace.argtypes = [jacobi.Job]
    sizes = [*range(1, jacobi.MAX_SIDE + 1), 1000]
    for name, is_complex, weighted, rows, columns in itertools.product(jacobi.OPERATIONS, (0, 1), (0, 8), sizes, sizes):
        if jacobi.refusal(name, {"batch": 99, "rows": rows, "columns": columns}, torch.device("cuda")) is None:
            job = jacobi.Job(jacobi.OPERATIONS.index(name), 0, is_complex, 1, 99, rows, columns)
            job.weights.data = weighted * ("weights" in OPERATIONS[name].operands)
            assert jacobi.workspace(job) == stand_in.workspace(job)
            assert 8 * jacobi.launch_of(job).teams * jacobi.workspace(job) <= 48 * 1024  # what every card allows


@pytest.mark.parametrize("fault", ["source", "library", "driver"])
def test_torchs_solver_serves_after_a_failure_whose_cause_is_shown(fault, driver, monkeypatch, request):
    rho = F.mix(kets(3, 9, 4)).to_dense()
    spectrum = torch.linalg.eigvalsh(rho)
    status = ctypes.c_int.in_dll(driver, "load_status")
    request.addfinalizer(lambda: setattr(status, "value", 0))
    if fault == "source":
        request.getfixturevalue("cache")
        monkeypatch.setattr(sources, "cuda_files", lambda: {"a.cu": "__device__ int x = misspelt;"})
    elif fault == "library":
        monkeypatch.setattr(nvrtc, "library", nvrtc.library.__wrapped__)
        monkeypatch.setattr(nvrtc, "_candidates", lambda: ["libabsent.so"])
    else:
        monkeypatch.setattr(jacobi, "image", lambda *_: b"")
        status.value = 209
    cause = {"source": "misspelt", "library": "libabsent", "driver": "cuModuleLoadData.*the stand-in refuses"}[fault]
    with pytest.warns(RuntimeWarning, match=cause):
        found = F.entropy(ql.DensityMatrix.from_dense(rho))
    torch.testing.assert_close(found, -(spectrum * spectrum.log()).sum(-1))
