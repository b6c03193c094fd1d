import os
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import qlayers
from qlayers.backends import native
from qlayers.runtime import dispatch, executor
from tests.overrule import favouring

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers, and the programs that they start, share the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Each takes ten seconds or more, and a quicker test covers much of the same code. `pytest -m slow` runs them.
SLOW = (
    "[sm_80]",
    "circuits/test_tracing.py::test_onnx",
    "circuits/test_tracing.py::test_one_graph_serves_every_size[reference]",
    "test_onnx.py::test_complex_operators_at_any_size[rearrangements]",
    "test_onnx.py::test_efnn",
    "test_onnx.py::test_a_shared_table_is_stored_once[ComplexEmbeddingBag]",
    "test_transforms.py::test_compile_takes_one_graph",
    "test_limits.py::test_a_thousand_steps_leak_nothing",
    "test_other_tools.py::test_jit_trace[reference]",
    "test_qpin.py::test_quick_run_on_mustard_with_bert",
    "test_humour.py::test_gpt2_finds_real_punchlines_as_surprising_as_english",
)
# These sweep many combinations. A fixed sample of their cases always runs, and the others count as slow.
SWEEPS = (
    "contract/test_toolbox.py::test_function[",
    "contract/test_programs.py::",
    "dropin/test_compile.py::test_one_graph_serves_every_batch_and_length[",
    "native/test_levels.py::",
    "native/test_fuzz.py::test_random_shapes[",
)


def _one_in(item):
    """The size of the sample, as one case in so many. Each kernel always meets its formula in `test_records.py`."""
    if "contract/" in item.nodeid and "triton" in item.name and "test_records" not in item.nodeid:
        return 1 if torch.cuda.is_available() else 4  # Triton's interpreter is slow
    return 2 if "[" in item.name and any(sweep in item.nodeid for sweep in SWEEPS) else 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.endswith(SLOW) or zlib.crc32(item.nodeid.encode()) % _one_in(item):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_root():
    """The folder of real data sets, one subfolder each, named by QLAYERS_DATA."""
    root = Path(os.environ.get("QLAYERS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not root.is_dir():
        pytest.skip("set QLAYERS_DATA to the folder of data sets")
    return root


@pytest.fixture(params=["reference", "native", "triton"])
def backend(request):
    """Force each back end in turn. Triton runs on the GPU if there is one, and in its interpreter if not."""
    if request.param == "triton":
        pytest.importorskip("tests.kernels.interpreter").hasten()
    with qlayers.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return "cuda" if backend != "native" and torch.cuda.is_available() else "cpu"


@pytest.fixture
def algebra(request):
    """Overrule the cost model with the operation that the test names by indirect parametrisation."""
    with favouring(request.param):
        yield request.param


@pytest.fixture
def forgetful(monkeypatch):
    """What the test teaches the runtime about its back ends is forgotten after it."""
    monkeypatch.setattr(dispatch, "retired", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    executor.forget()
    yield
    executor.forget()


@pytest.fixture
def lose_extension(monkeypatch, forgetful):
    def lose():
        monkeypatch.setattr(native, "extension", None)
        monkeypatch.setattr(native, "_missing", "it is not built")
        executor.forget()

    return lose
