"""A failed assert ends its process's use of the GPU, so each runs in a process of its own."""

import subprocess
import sys

import pytest

CALLS = {
    "must not be negative": "ql.functional.mix(torch.randn(2, 4), torch.tensor([1.0, BAD]), mask)",
    "below num_embeddings": "ql.ComplexEmbeddingBag(3, 4)(torch.tensor([1, -3 * BAD]), None, mask)",
}


@pytest.mark.parametrize("message", CALLS)
def test_a_bad_value_fails_on_the_device_unless_it_is_masked(gpu, message):
    program = f"""
import torch, qlayers as ql
torch.set_default_device("cuda")
BAD = -1
for counts in False, True:
    mask = torch.tensor([True, counts])
    {CALLS[message]}
    torch.cuda.synchronize()
    print("passed", counts, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "passed False" in done.stdout and "passed True" not in done.stdout, done.stderr
    assert message in done.stdout + done.stderr
