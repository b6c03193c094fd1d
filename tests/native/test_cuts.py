"""The plan of a matrix product, for a tile that this CPU may not have."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_cutting_ends_with_the_tile_of_neon(tmp_path):
    program = tmp_path / "cuts"
    subprocess.run(["g++", "-std=c++17", "-I", HERE.parents[1] / "csrc", HERE / "cuts.cpp", "-o", program], check=True)
    limited = ["sh", "-c", 'ulimit -t 10; exec "$0"', program]  # so that an endless loop fails
    assert int(subprocess.run(limited, check=True, capture_output=True).stdout) == 5 * 128 * 3 * 5
