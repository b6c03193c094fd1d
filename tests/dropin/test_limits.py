"""Memory: none leaks, and a request for too much is refused."""

import gc
import re
import subprocess
import sys
import weakref

import psutil
import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from qlayers.runtime.programs import run
from tests.dropin.cases import ids, is_number, kets, loss_of
from tests.records import DIFFERENTIABLE, joined, make


class ManyKernels(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.bag = ql.ComplexEmbedding(23, 16), ql.ComplexEmbeddingBag(23, 4)
        self.words = ql.ComplexEmbeddingMixture(23, 16, window=(1, 2))
        self.few, self.many = ql.Measurement(16, 2), ql.Measurement(16, 200)

    def forward(self, words):
        tokens, ket = self.embedding(words), self.bag(words)
        rho = F.mix(tokens, "norm")
        dense = ql.DensityMatrix.from_dense(rho.to_dense())
        parts = [self.few(tokens).mean(1), self.many(rho), self.many(dense[:1]), self.many(dense)]
        parts += [self.few(F.tensor_product(ket, ket)), F.entropy(F.mix(tokens[:2, :2]))]
        parts += [F.purity(F.mix(F.polar(ket.real, ket.imag)))[None]]
        mask, flat = words > 3, torch.tensor([0, 5])
        parts += [self.few(self.words(words), max_over=mask).sum(1), self.few(tokens, max_over=mask)]
        parts += [self.few(F.mix(tokens[0], offsets=flat)), self.few(F.mix(tokens, window=2)).mean(1)]
        return sum(map(loss_of, parts))


def test_a_thousand_steps_leak_nothing(kernels):
    model = ManyKernels()
    optimiser = torch.optim.Adam(model.parameters(), fused=True)

    calls = [make(name, 3, 4, 5, 6) for name in DIFFERENTIABLE]

    def footprint(steps):
        for step in range(steps):
            record, operands, options = calls[step % len(calls)]
            leaves = [x.detach().requires_grad_(is_number(x)) for x in operands]
            joined(run(record, *leaves, *options)).abs().sum().backward()
            optimiser.zero_grad()
            model(ids(32, 12 - step % 5)).backward()
            optimiser.step()
            kernels.passes.clear()
        gc.collect()
        sys._clear_type_cache()  # it holds a few thousand names, and their number wanders
        return psutil.Process().memory_info().rss, sys.getallocatedblocks()

    before, after = footprint(100), footprint(1000)
    assert after[0] - before[0] < 1000 * 4096  # one step handles about 1 MB
    assert after[1] - before[1] < 500  # under one Python object a step


def test_a_graph_is_freed_without_the_garbage_collector(model, inputs):
    gc.disable()
    try:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
            output = model(*inputs)
        references = [weakref.ref(x) for x in (*saved, output)]
        del output
        saved.clear()
        assert len(references) > 1
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


HUGE = 2**22  # its square in complex numbers is 128 TiB, more than a process can address
TOO_LARGE = {
    "matrix": lambda: F.mix(kets(1).expand(4, 1, HUGE)).to_dense(),
    "probabilities": lambda: F.measure(kets(1).expand(4 * HUGE, 1), kets(1).expand(4 * HUGE, 1)),
    "product": lambda: F.tensor_product(kets(1).expand(HUGE), kets(1).expand(4 * HUGE)).to_dense(),
    "copy": lambda: F.superpose(torch.ones(1).expand(HUGE, HUGE, 64)),
    "look-up": lambda: ql.ComplexEmbedding(1, HUGE)(torch.zeros(1, dtype=torch.int64).expand(4 * HUGE)),
    "table": lambda: ql.ComplexEmbedding(HUGE, 64 * HUGE),
}


@pytest.mark.parametrize("request_", TOO_LARGE.values(), ids=TOO_LARGE)
def test_a_request_too_large_fails_with_its_size_and_the_process_lives(request_):
    with pytest.raises((RuntimeError, MemoryError), match=r"allocate \d+ bytes") as caught:
        request_()
    assert int(re.search(r"allocate (\d+) bytes", str(caught.value))[1]) >= 2**48
    assert F.measure(torch.tensor([3.0, 4.0]), torch.eye(2)).tolist() == pytest.approx([0.36, 0.64])


def test_import_is_light_and_needs_no_gpu_or_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch
before = set(sys.modules)
import qlayers as ql
ql.Measurement(3, 2)(torch.randn(4, 3)).sum().backward()
loaded = set(sys.modules) - before
assert not {"torch._dynamo", "sympy", "matplotlib", "transformers", "qlayers.kernels"} & loaded, loaded
assert not torch.cuda.is_initialized()
assert ql.active_backend() == "native"
"""
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", program], check=True)
