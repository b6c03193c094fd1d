"""The native build: it needs a C++17 compiler, nvcc for the CUDA part, and no torch. Metadata is in pyproject.toml."""

import os
import runpy
import shutil
import subprocess
from glob import glob
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Both builds carry a digest of all the sources, so any change must rebuild both.
SOURCES = sorted(glob("csrc/**/*.*", recursive=True))

# A top-level module, so that an unbuilt checkout, which shadows the installed package, still finds the build.
native = Extension(
    "_qlayers_native",
    sources=sorted(glob("csrc/binding/*.cpp")),
    depends=SOURCES,
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # with no compiler the reference serves, and says so
)

# A plain C library for ctypes, named like a module so that it is found the same way. Without it torch's solver serves.
cuda = Extension("_qlayers_cuda", ["csrc/eigen/jacobi.cu"], depends=SOURCES, py_limited_api=True, optional=True)
NVCC = shutil.which("nvcc") or shutil.which("nvcc", path=os.path.join(os.environ.get("CUDA_HOME", os.devnull), "bin"))
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for whatever came later.
GPUS = ["-gencode=arch=compute_80,code=[sm_80,compute_80]", "-gencode=arch=compute_90,code=sm_90"]


class BuildWithNvcc(build_ext):
    def build_extension(self, ext: Extension) -> None:
        os.makedirs(self.build_temp, exist_ok=True)
        Path(self.build_temp, "index.h").write_text(runpy.run_path("qlayers/backends/sources.py")["index"]())
        ext.include_dirs = [self.build_temp, "csrc"]
        if ext.name != cuda.name:
            return super().build_extension(ext)
        target = self.get_ext_fullpath(ext.name)
        os.makedirs(os.path.dirname(os.path.abspath(target)), exist_ok=True)
        options = [
            "-std=c++17",
            "-O3",
            "-shared",
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            f"-I{self.build_temp}",
            "-Icsrc",
            *GPUS,
        ]
        try:
            subprocess.run([str(NVCC), *options, *ext.sources, "-o", target], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error  # which only warns, as the library is optional


# The Triton kernels have no __init__.py, so they are listed by their folders.
KERNELS = sorted({".".join(("qlayers", *path.parent.parts)) for path in Path("kernels").rglob("*.py")})

setup(
    packages=[*find_packages(include=["qlayers", "qlayers.*"]), *KERNELS],
    package_dir={"qlayers.kernels": "kernels"},
    ext_modules=[native, cuda] if NVCC else [native],
    cmdclass={"build_ext": BuildWithNvcc},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
