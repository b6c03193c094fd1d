"""Every way to install. The default run leaves this folder out: `pytest tests/install`."""

import shutil
import tarfile
import zipfile

import pytest

from tests.install.conftest import run

# Runs the installed Triton kernels in the interpreter, if there is a Triton, and says which files were used.
WHERE = """
import importlib.util, torch, qlayers as ql, _qlayers_native
if importlib.util.find_spec("triton"):
    with ql.use_backend("triton"):
        assert ql.functional.measure(torch.ones(1, 4) * 1j, torch.eye(4)).allclose(torch.tensor(0.25))
print(ql.active_backend(), ql.__file__, _qlayers_native.__file__, sep="\\n")
"""


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_the_command_finds_both_back_ends(source, distributions, checkout, install, tmp_path):
    python = install(f"git+{checkout.as_uri()}" if source == "git" else distributions[source])
    report = run(python, "-m", "qlayers", "--check", cwd=tmp_path).stdout
    assert "cpu: the native back end is active" in report
    assert "Triton kernels: found" in report
    if source == "wheel":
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
    modules |= {f"qlayers/kernels/{path.name}" for path in checkout.glob("kernels/*.py")}
    built = {"_qlayers_native.abi3.so", *(["_qlayers_cuda.abi3.so"] if shutil.which("nvcc") else [])}
    assert {name for name in names if ".dist-info/" not in name} == modules | built | {"qlayers/py.typed"}
    assert any(name.endswith("/licenses/LICENSE") for name in names)


def test_the_sdist_can_be_cited_and_holds_no_build(distributions):
    with tarfile.open(distributions["sdist"]) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert {"LICENSE", "CITATION.cff", "README.md"} <= names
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
    assert "slower reference" in warning and "install a C++17 compiler" in warning
    checked = run(python, "-m", "qlayers", "--check", cwd=tmp_path, check=False)
    assert checked.returncode == 1
    assert "the reference back end is active" in checked.stdout and "WRONG" not in checked.stdout
