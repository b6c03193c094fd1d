"""Every way to install. The default run leaves this folder out: `pytest tests/install`."""

import shutil
import tarfile
import zipfile

import pytest

from qlayers.backends import sources
from tests.install.conftest import run

# Runs the installed Triton kernels in the interpreter, if there is a Triton, and says which files were used.
WHERE = """
import importlib.util, torch, qlayers as ql, _qlayers_native
if importlib.util.find_spec("triton"):
    with ql.use_backend("triton"):
        assert ql.functional.measure(torch.ones(1, 4) * 1j, torch.eye(4)).allclose(torch.tensor(0.25))
print(ql.active_backend(), ql.__file__, _qlayers_native.__file__, sep="\\n")
"""
# The README's net learns whether a sentence holds the word 1. It is then frozen and exported.
SERVE = """
import onnxruntime, torch, qlayers as ql
torch.manual_seed(0)
net = torch.nn.Sequential(
    ql.ComplexEmbeddingMixture(9, 8, padding_idx=0),
    ql.Measurement(8, 16, scaled=True),
    torch.nn.BatchNorm1d(16),
    torch.nn.Linear(16, 2),
)
optimizer = torch.optim.Adam(net.parameters(), 0.03)
for _ in range(60):
    ids = torch.randint(9, (64, 5))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(net(ids), (ids == 1).any(1).long()).backward()
    optimizer.step()
served, other = ql.freeze(net), torch.randint(9, (200, 4))
torch.onnx.export(served, (ids,), "net.onnx", dynamic_shapes=[{0: "batch", 1: "length"}], verbose=False)
logits = torch.from_numpy(onnxruntime.InferenceSession("net.onnx").run(None, {"input": other.numpy()})[0])
torch.testing.assert_close([logits, served(other)], [net.eval()(other)] * 2, rtol=1e-4, atol=1e-4)
assert (logits.argmax(1) == (other == 1).any(1)).float().mean() > 0.9
print(ql.__file__)
"""


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_install_has_both_back_ends_and_serves_a_net(source, distributions, checkout, install, tmp_path):
    python = install(f"git+{checkout.as_uri()}" if source == "git" else distributions[source])
    report = run(python, "-m", "qlayers", "--check", cwd=tmp_path).stdout
    assert "cpu: the native back end is active" in report
    assert "Triton kernels: found" in report
    if source != "sdist":  # of which the wheel was made
        assert run(python, "-c", SERVE, cwd=tmp_path).stdout.startswith(str(tmp_path / "env"))
    if source == "wheel":
        shipped = "from qlayers.backends import sources; print(ascii(sources.cuda_files()))"
        assert run(python, "-c", shipped, cwd=tmp_path).stdout.strip() == ascii(sources.cuda_files())
        for folder, package in [(tmp_path, tmp_path / "env"), (checkout, checkout)]:  # an unbuilt checkout shadows it
            backend, *files = run(python, "-c", WHERE, cwd=folder, TRITON_INTERPRET="1").stdout.splitlines()
            assert backend == "native"
            assert files[0].startswith(str(package))
            assert files[1].startswith(str(tmp_path / "env"))


def test_what_the_wheel_holds(distributions, checkout):
    assert "-cp310-abi3-" in distributions["wheel"].name
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
    modules = {path.relative_to(checkout).as_posix() for path in checkout.glob("qlayers/**/*.py")}
    modules |= {f"qlayers/{path.relative_to(checkout).as_posix()}" for path in checkout.glob("kernels/**/*.py")}
    assert {"qlayers/kernels/ops/pool/pool.py", "qlayers/layers/memo.py", "qlayers/export/rules.py"} <= modules
    built = {"_qlayers_native.abi3.so", *(f"qlayers/csrc/{name}" for name in sources.cuda_files())}
    assert {name for name in names if ".dist-info/" not in name} == modules | built | {"qlayers/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_the_sdist_holds_every_source_and_no_build(distributions, checkout):
    with tarfile.open(distributions["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "CITATION.cff", "README.md"} <= names
    files = [path for folder in ("csrc", "kernels") for path in checkout.glob(f"{folder}/**/*.*")]
    assert {path.relative_to(checkout).as_posix() for path in files if path.suffix != ".pyc"} <= names
    assert not any(name.endswith((".so", ".o", ".pyc")) for name in names)


def test_with_no_compiler_one_warning_says_what_is_missing(distributions, install, tmp_path):
    python = install(distributions["sdist"], CC="no-such-compiler", CXX="no-such-compiler")
    program = """
import warnings, torch
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import qlayers as ql
    for _ in range(2):
        rho = ql.Mixture()(ql.ComplexEmbedding(9, 4)(torch.tensor([[1, 2]])))
        (ql.Measurement(4, 3)(rho).sum() + ql.functional.entropy(rho).sum()).backward()
for warning in caught:
    print(warning.message)
"""
    (warning,) = run(python, "-c", program, cwd=tmp_path).stdout.splitlines()
    assert "slower reference" in warning and "no-such-compiler" in warning and "C++17 compiler" in warning
    checked = run(python, "-m", "qlayers", "--check", cwd=tmp_path, check=False)
    assert checked.returncode == 1
    assert "the reference back end is active" in checked.stdout and "WRONG" not in checked.stdout


def test_a_failed_build_gives_the_compilers_reason_until_one_succeeds(checkout, install, tmp_path):
    source = shutil.copytree(checkout, tmp_path / "source", symlinks=True)
    (tmp_path / "broken.h").write_text("#error the header is broken")
    python = install("--editable", source, CPPFLAGS=f"-include {tmp_path / 'broken.h'}", CXX="c++")
    program = "import qlayers; print(qlayers.active_backend())"
    failed = run(python, "-c", program, cwd=tmp_path)
    assert failed.stdout.strip() == "reference" and "the header is broken" in failed.stderr
    # What the failure left in the checkout must not hide the new build.
    assert run(install("--editable", source), "-c", program, cwd=tmp_path).stdout.strip() == "native"
