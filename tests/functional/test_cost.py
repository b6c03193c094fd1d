"""Factored states stay factored: the largest tensor that a call makes, and what the fused operations are given."""

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets

MEGABYTE = 2**20


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.untyped_storage().nbytes() for x in pytree.tree_leaves(result) if torch.is_tensor(x)]
        self.size = max([self.size, *sizes])
        return result


def planned(*shape):
    """A tensor with no memory, so that a call that would need terabytes is seen at no cost."""
    return torch.empty(shape, dtype=torch.complex64, device="meta", requires_grad=True)


def pairs(*batch, dim=4096):
    return F.tensor_product(planned(*batch, dim), planned(*batch, dim))


CALLS = {
    "product measurement": lambda: F.measure(pairs(8), pairs(600)),
    "mixed products": lambda: F.measure(F.mix(pairs(8, 5), "norm"), pairs(600)),
    "windows of products": lambda: F.measure(F.mix(pairs(8, 50), window=(1, 30)), pairs(600)),
    "sum of products": lambda: F.measure(0.5 * F.mix(pairs(8, 5)) + F.mix(pairs(8, 2)), pairs(600)),
    "few kets, product vectors": lambda: F.measure(planned(4, 256 * 256), pairs(600, dim=256)),
    "entangled": lambda: F.measure(
        F.entangle(planned(4, 256), planned(4, 256), planned(256, 256)), pairs(600, dim=256)
    ),
    "purity of products": lambda: F.purity(F.mix(pairs(8, 5))),
    "partial trace of products": lambda: F.purity(F.partial_trace(F.mix(pairs(8, 5)), (4096, 4096), [1])),
    "partial trace of kets": lambda: F.purity(F.partial_trace(planned(8, 2**16), (2**14, 4), [0])),
    "all pairs of overlaps": lambda: F.overlap(F.mix(planned(100, 1, 3, 4096)), F.mix(planned(1, 100, 3, 4096))),
    "all pairs with matrices": lambda: F.overlap(
        planned(99, 1, 128), ql.DensityMatrix.from_dense(planned(99, 128, 128))
    ),
    "all pairs of fidelities": lambda: F.fidelity(F.mix(planned(50, 1, 3, 4096)), F.mix(planned(50, 3, 4096))),
    "all pairs of distances": lambda: F.trace_distance(F.mix(planned(50, 1, 3, 4096)), F.mix(planned(50, 3, 4096))),
    "fidelities with matrices": lambda: F.fidelity(
        F.mix(planned(50, 1, 2, 128)), ql.DensityMatrix.from_dense(planned(50, 128, 128))
    ),
    "product of long mixtures": lambda: F.measure(
        F.tensor_product(F.mix(planned(64, 512, 4)), F.mix(planned(64, 512, 4))), planned(8, 16)
    ),
    "kets of many qubits": lambda: F.measure(planned(4, 2**18), F.tensor_product(*[planned(600, 2)] * 18)),
    "channel on kets": lambda: F.purity(F.apply_channel(F.mix(planned(200, 3, 1024)), planned(2, 1024, 1024))),
    "expectation of kets": lambda: F.expectation(planned(500, 1024), planned(2, 1024, 1024)),
    "long sequence": lambda: F.measure(F.mix(planned(100_000, 8), window=4), planned(8, 8)),
}


@pytest.mark.parametrize("name", CALLS)
def test_takes_megabytes(name):
    with LargestTensor() as largest:
        CALLS[name]().sum().backward()
    assert MEGABYTE / 4 < largest.size < 32 * MEGABYTE


def measured(function, *arguments):
    """The number of kets that each fused measurement reads."""
    steps = [step for step in ql.explain(function, *arguments) if step.operation.startswith("measure")]
    return [step.sizes["batch"] * step.sizes["tokens"] for step in steps]


def test_a_factor_that_broadcasts_is_measured_once():
    target, context, mask = kets(40, 1, 64), kets(40, 11, 64), torch.rand(40, 11) < 0.5
    assert measured(ql.Measurement((64, 64), 50), F.mix(F.tensor_product(target, context), None, mask)) == [40, 440]


def test_each_token_is_measured_once_for_all_windows():
    windows = F.mix(kets(9, 40, 64), "norm", window=(1, 2, 3, 4))
    assert measured(ql.Measurement(64, 50), ql.Unitary(64)(2 * windows)) == [360]


def test_mixing_tensors_computes_nothing():
    states = kets(4, 5, 6)
    with LargestTensor() as largest:
        F.mix(states, "norm")
    assert largest.size == 0
