"""The native build: it needs a C++17 compiler and no torch. Metadata is in pyproject.toml."""

import contextlib
import os
import re
import runpy
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = runpy.run_path("qlayers/backends/sources.py")
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free-threaded Python has none

# A top-level module, so that an unbuilt checkout, which shadows the installed package, still finds the build.
native = Extension(
    "_qlayers_native",
    sources=sorted(glob("csrc/binding/*.cpp")),
    depends=sorted(glob("csrc/**/*.*", recursive=True)),  # the build carries a digest of them all
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
    py_limited_api=STABLE_ABI,
    optional=True,  # if the build fails the reference serves, and says why
)


@contextlib.contextmanager
def recording_stderr(lines: list[str]) -> Iterator[None]:
    """The compiler writes to the descriptor that it inherits. What it wrote is still shown, at the end."""
    sys.stderr.flush()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        original = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            log.seek(0)
            lines += log
            sys.stderr.writelines(lines)


class BuildOrExplain(build_ext):
    """pip hides the output of a build that only warns. So a failed one leaves a module that raises with the cause."""

    failure: str | None = None

    def build_extension(self, ext: Extension) -> None:
        os.makedirs(self.build_temp, exist_ok=True)
        Path(self.build_temp, "index.h").write_text(SOURCES["index"]())
        ext.include_dirs = [self.build_temp, "csrc"]
        output: list[str] = []
        try:
            with recording_stderr(output):
                super().build_extension(ext)
        except Exception as error:
            causes = [line for line in output if re.search("error:|cannot find", line, re.IGNORECASE)]
            self.failure = " ".join((causes[0] if causes else str(error)).split())
            Path(self.get_ext_fullpath(ext.name)).unlink(missing_ok=True)
            raise

    def run(self) -> None:
        super().run()
        built = Path(self.get_ext_fullpath(native.name))
        stand_in = built.with_name(f"{native.name}.py")
        if self.failure is None:
            stand_in.unlink(missing_ok=True)
            return
        needs = "a C++17 compiler (GCC 9 or newer, or Clang) and Python's headers"
        built.parent.mkdir(parents=True, exist_ok=True)
        built.unlink(missing_ok=True)
        stand_in.write_text(f"raise ImportError({f'its build, which needs {needs}, failed with: {self.failure}'!a})\n")


class BuildWithCudaSources(build_py):
    """The CUDA kernel is compiled at first use, so its sources go into the package."""

    def run(self) -> None:
        super().run()
        for name in () if self.editable_mode else SOURCES["cuda_files"]():
            target = Path(self.build_lib, "qlayers", "csrc", name)
            self.mkpath(str(target.parent))
            self.copy_file(f"csrc/{name}", str(target))


# The Triton kernels have no __init__.py, so they are listed by their folders.
KERNELS = sorted({".".join(("qlayers", *path.parent.parts)) for path in Path("kernels").rglob("*.py")})

setup(
    packages=[*find_packages(include=["qlayers", "qlayers.*"]), *KERNELS],
    package_dir={"qlayers.kernels": "kernels"},
    ext_modules=[native],
    cmdclass={"build_ext": BuildOrExplain, "build_py": BuildWithCudaSources},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if STABLE_ABI else {},
)
