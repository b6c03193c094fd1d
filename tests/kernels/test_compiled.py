"""What the kernels compile to. The interpreter cannot share a process with the compiler."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.ahead_of_time import CASES, MATRIX_KERNELS, SHARED_BYTES

ROOT = Path(__file__).parents[2]
# Ampere gets each kernel once. Hopper gets every case, and also lower precision and rows that are not aligned.
COMPILED = {80: [*CASES, "--once"], 90: [*CASES, "factored-fast", "measure_kets_via_matrix", "narrow-bag"]}


@pytest.fixture(scope="module", params=COMPILED, ids="sm_{}".format)
def report(request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        "-m",
        "tests.kernels.ahead_of_time",
        str(request.param),
        *COMPILED[request.param],
        "--json",
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"capability": request.param}


def test_every_kernel_is_compiled(report):
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "kernels").rglob("*.py"))
    assert {kernel["kernel"] for kernel in report["kernels"]} == set(re.findall(r"def (\w+)_kernel\(", source))


def test_shared_memory_fits(report):
    assert not [kernel for kernel in report["kernels"] if kernel["shared"] > SHARED_BYTES[report["capability"]]]


def test_nothing_spills(report):
    assert not [kernel for kernel in report["kernels"] if kernel["spilled"]]


def test_matrix_kernels_use_tensor_cores_and_pipeline_their_loads(report):
    wanted, slower = ("wgmma", "mma") if report["capability"] == 90 else ("mma", "wgmma")
    for kernel in report["kernels"]:
        if kernel["kernel"] in MATRIX_KERNELS:
            assert kernel[wanted] and not kernel[slower] and kernel["cp.async"], kernel


on_hopper = pytest.mark.parametrize("report", [90], indirect=True)


@on_hopper
def test_no_new_batch_size_or_length_compiles_anything(report):
    assert not {name: case["recompiled"] for name, case in report["cases"].items() if case["recompiled"]}


@on_hopper
def test_remembered_launches_match_the_first(report):
    assert all(case["repeats"] and case["launches"] for case in report["cases"].values())
