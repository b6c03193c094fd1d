"""The native build. It needs a C++17 compiler but not torch; the metadata is in pyproject.toml."""

from glob import glob

from setuptools import Extension, find_packages, setup

# A top-level module, so that an unbuilt checkout, which shadows the installed package, still finds the build.
native = Extension(
    "_qlayers_native",
    sources=sorted(glob("csrc/*.cpp")),
    depends=sorted(glob("csrc/*.h")),
    language="c++",
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,  # with no compiler the reference serves, and says so
)

setup(
    packages=[*find_packages(include=["qlayers", "qlayers.*"]), "qlayers.kernels"],
    package_dir={"qlayers.kernels": "kernels"},
    ext_modules=[native],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
