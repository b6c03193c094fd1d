"""Which back end and algebra serve a call, and what happens when one cannot."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.backends import Call, KernelFailure, native, sources
from qlayers.ops.embedding.polar import POLAR
from qlayers.runtime import executor, self_check
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import evaluate, kets

pytestmark = pytest.mark.usefixtures("forgetful")


def test_the_reference_serves_an_operation_that_no_back_end_has(device, monkeypatch):
    unknown, x = dataclasses.replace(POLAR, name="unknown"), torch.randn(3, 4, device=device)
    monkeypatch.setitem(OPERATIONS, "unknown", unknown)
    torch.testing.assert_close(run(unknown, x, x, None), F.polar(x, x))
    (step,) = ql.explain(run, unknown, x, x, None)
    assert step.backend == "reference"
    assert step.refusals


def test_cpp_names_what_it_lacks():
    with pytest.raises(NotImplementedError, match="unknown"):
        native.run("unknown", False, Call())
    with pytest.raises(KeyError, match="dim"):
        native.run("damp_short_rows", False, Call(precision="float32"))


def test_a_stale_build_is_not_used(monkeypatch):
    monkeypatch.setattr(sources, "digest", lambda: "of newer sources")
    extension, reason = native._load()
    assert extension is None
    assert "other sources" in reason


def test_free_threaded_python_leaves_a_stable_abi_build_alone(monkeypatch):
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: name == "Py_GIL_DISABLED")
    monkeypatch.setattr(native.extension.__spec__, "origin", "_qlayers_native.abi3.so")
    extension, reason = native._load()
    assert extension is None and "GIL" in reason


def test_the_digest_follows_the_sources(monkeypatch, tmp_path):
    monkeypatch.setattr(sources, "FOLDER", tmp_path)
    (tmp_path / "ops" / "family").mkdir(parents=True)
    (tmp_path / "binding").mkdir()
    before = sources.digest()
    (tmp_path / "ops" / "family" / "new.h").write_text("")
    assert sources.digest() != before
    assert "ops/family/new.h" in sources.index()


@pytest.mark.parametrize(
    ("shape", "operators", "algebra"),
    [((256, 128, 8), 200, "mixture_matrix"), ((2, 4, 512), 200, "measure_kets")],
)
def test_explain_shows_the_cheapest_algebra(shape, operators, algebra):
    steps = ql.explain(ql.Measurement(shape[-1], operators), F.mix(kets(*shape)))
    step = [step for step in steps if step.costs][-1]
    assert (step.operation, step.backend) == (algebra, "native")
    assert min(step.costs, key=step.costs.get) == algebra
    assert tuple(step.sizes[name] for name in ("batch", "tokens", "dim")) == shape
    assert all(name in str(step) for name in step.costs)


@pytest.fixture
def spoil(monkeypatch):
    """Let fault(call) follow one pass of every C++ kernel."""
    kernel = native.run
    monkeypatch.setattr(executor.Bound, "_compiled", lambda *_: None)

    def install(direction, fault):
        def spoiled(operation, backward, call):
            kernel(operation, backward, call)
            if backward == (direction == "backward"):
                fault(call)

        monkeypatch.setattr(native, "run", spoiled)
        executor.forget()

    return install


def raising(error):
    def fault(call):
        raise error

    return fault


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("traced", [False, True])
def test_a_kernel_that_fails_leaves_the_reference_serving_with_one_warning(spoil, direction, traced):
    inputs, function = [torch.randn(3, 4), torch.randn(3, 4)], F.polar
    with ql.use_backend("reference"):
        expected, upstream = evaluate(function, inputs)
    if traced:
        torch.compiler.reset()
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    spoil(direction, raising(KernelFailure("has too little shared memory")))
    with pytest.warns(RuntimeWarning, match="polar has too little shared memory") as caught:
        for _ in range(2):
            torch.testing.assert_close(evaluate(function, inputs, upstream)[0], expected)
    assert sum(warning.category is RuntimeWarning for warning in caught) == 1


def test_a_forced_kernel_that_fails_raises_and_so_does_a_lack_of_memory(spoil):
    x = torch.randn(3, 4)
    spoil("forward", raising(KernelFailure("does not compile")))
    with ql.use_backend("native"), pytest.raises(RuntimeError, match="does not compile"):
        F.polar(x, x)
    spoil("forward", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        F.polar(x + 1, x[0])


@pytest.mark.parametrize(("direction", "buffer"), [("forward", "result"), ("backward", "phase_gradient")])
def test_a_wrong_kernel_is_caught_before_its_first_use(spoil, monkeypatch, direction, buffer):
    monkeypatch.setattr(self_check, "CHECKED_DEVICES", ("cpu",))
    monkeypatch.setattr(self_check, "_passed", set())
    spoil(direction, lambda call: getattr(call, buffer).mul_(1.01))
    x = torch.randn(3, 4)
    random_state = torch.get_rng_state()
    with torch.inference_mode(), pytest.warns(RuntimeWarning, match="polar is wrong"):
        torch.testing.assert_close(F.polar(x, x), x * torch.exp(1j * x))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_results_stay_right_without_any_private_name_of_torch():
    program = Path(__file__).with_name("without_private_names.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot simulate a device",
)
def test_every_layer_and_spectrum_runs_on_a_device_with_the_limits_of_mps():
    command = [sys.executable, "-m", "tests.runtime.simulated_mps"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout[-100:] + done.stderr


def test_only_two_files_name_what_is_private_to_torch():
    root = Path(ql.__file__).parent
    private = re.compile(r"torch(\.\w+)*\._(?!_)\w|\._(version|base|is_zerotensor)\b")
    files = [*root.rglob("*.py"), *(root / "kernels").rglob("*.py")]
    assert {path.name for path in files if private.search(path.read_text(encoding="utf-8"))} == {
        "_torch.py",
        "_torch_workarounds.py",
    }
