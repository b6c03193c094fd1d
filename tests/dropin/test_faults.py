"""Faults of other kernel libraries that no other suite covers. docs/contributing.md maps each fault to its test."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.backends import native
from tests.dropin.cases import assert_close, kets

ROOT = Path(__file__).parents[2]


def test_rows_past_two_to_the_31_elements_on_a_cpu():
    rows, dim = 2**21 + 2, 2**10
    try:
        table = torch.empty(rows, dim, dtype=torch.bfloat16)  # 4 GiB of addresses; only two rows are ever touched
    except RuntimeError:
        pytest.skip("this system does not lend memory before it is touched")
    table[-2:] = ends = torch.randn(2, dim).bfloat16()
    for layer_type, function in [(ql.ComplexEmbedding, F.polar), (ql.ComplexEmbeddingBag, F.superpose)]:
        layer, tables = layer_type(rows, dim, device="meta"), {"amplitude": table, "phase": table}
        found = torch.func.functional_call(layer, tables, torch.tensor([rows - 2, rows - 1]))
        assert_close(found, function(ends, ends))


def test_a_batch_over_65535_on_a_cpu():
    states, vectors = kets(2**16 + 3, 2, 3).requires_grad_(), kets(4, 3)

    def last_rows(states):
        output = F.measure(F.mix(states), vectors) + F.measure(F.superpose(states), vectors)
        return output[-5:], torch.autograd.grad(output.sum(), states)[0][-5:]

    assert_close(last_rows(states), last_rows(states[-5:]))


def test_no_kernel_is_autotuned_or_adds_atomically():
    """A maximum is the same in any order, and however often a tuner would repeat it."""
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (ROOT / "kernels").rglob("*.py")]
    names = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert "load" in names
    assert {name for name in names if name.startswith(("atomic", "autotune"))} <= {"atomic_max"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_extension_links_to_nothing_of_torch():
    program = "import _qlayers_native; print(open('/proc/self/maps').read())"
    mapped = subprocess.check_output([sys.executable, "-c", program], cwd=Path(native.extension.__file__).parent)
    assert b"_qlayers_native" in mapped
    assert not re.search(rb"libtorch|libc10|libgomp", mapped)
