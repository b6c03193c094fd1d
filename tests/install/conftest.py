"""Fresh environments outside the checkout. They borrow torch and the other dependencies, and nothing of qlayers."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def run(*command, cwd, check=True, **variables):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """An unbuilt git repository of the working tree."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.split("\0"):
        if name and os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    identity = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init", "add .", f"{identity} commit -m snapshot"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """The environment variables that put a cache before the C++ compiler. CI's own install has filled its cache."""
    folder = tmp_path_factory.mktemp("objects")
    cache = os.environ.get("QLAYERS_OBJECTS", folder)
    real = os.environ.get("CXX") or sysconfig.get_config_var("CXX")
    script = shlex.join([sys.executable, "-S", str(Path(__file__).with_name("caching_compiler.py")), str(cache)])
    wrapper = folder / "c++"
    wrapper.write_text(f'#!/bin/sh\nexec {script} {real} "$@"\n')
    wrapper.chmod(0o755)
    return {"CXX": str(wrapper)}


@pytest.fixture(scope="session")
def distributions(checkout, compiler, tmp_path_factory):
    """The sdist, and the wheel made from it, each built in an environment that holds setuptools alone."""
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", checkout, "source", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "source", cwd=folder, **compiler)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


@pytest.fixture(scope="session")
def dependencies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dependencies")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "qlayers" not in entry.name:
            (folder / entry.name).symlink_to(entry)
    return folder


@pytest.fixture
def install(dependencies, compiler, tmp_path):
    """Install a requirement in a new environment, and return its Python."""
    venv.create(tmp_path / "env", symlinks=True)
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(f"{dependencies}\n")
    python = tmp_path / "env" / "bin" / "python"

    def install(*requirement, **overrides):
        run(python, "-m", "pip", "install", "--no-cache-dir", *requirement, cwd=tmp_path, **compiler | overrides)
        return python

    return install
