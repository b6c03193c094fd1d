"""Each C++ header includes what it uses, so that an editor or a compiler can read it alone."""

import shutil
import subprocess

import pytest

from qlayers.backends import sources

# isa.h is the body of a translation unit, and includes a generated file.
HEADERS = sorted(path for path in sources.FOLDER.rglob("*.h") if path.name != "isa.h")


def test_each_header_has_an_include_guard():
    assert HEADERS
    assert [path.name for path in HEADERS if "\n#pragma once\n" not in path.read_text(encoding="utf-8")] == []


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_each_header_compiles_alone(tmp_path):
    # The standard library takes most of the time, so the one header that includes it is precompiled.
    command, system = ["g++", "-std=c++17", "-w", "-I", sources.FOLDER, "-x", "c++-header"], tmp_path / "system.h"
    system.write_text('#include "binding/runtime.h"\n')
    subprocess.run([*command, system], check=True)
    others = [path for path in HEADERS if path.name != "runtime.h"]
    result = subprocess.run([*command, "-fsyntax-only", "-include", system, *others], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
