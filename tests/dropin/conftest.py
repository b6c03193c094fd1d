from collections import Counter

import pytest

from qlayers.backends import native
from tests.dropin.cases import CASES, Model, make_inputs, step


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def model(name, seeded):
    return Model(name)


@pytest.fixture
def inputs(name, model):
    return make_inputs(name)


class Kernels:
    """Counts the passes that reach the C++ kernels."""

    def __init__(self):
        self.passes = []

    def watching(self, direction, function):
        def watched(call, *tensors):
            self.passes.append((direction, call))
            function(call, *tensors)

        return watched

    def taken(self):
        """The numbers of forward and backward passes since the last look."""
        counts = Counter(direction for direction, _ in self.passes)
        self.passes.clear()
        return counts["forward"], counts["backward"]


@pytest.fixture
def kernels(monkeypatch):
    spy = Kernels()
    for direction in ("forward", "backward"):
        monkeypatch.setattr(native, direction, spy.watching(direction, getattr(native, direction)))
    return spy


@pytest.fixture
def eager(model, inputs, kernels):
    """The results of an ordinary step, and the numbers of fused passes that it took."""
    results, passes = step(model, inputs), kernels.taken()
    assert min(passes) > 0
    return results, passes
