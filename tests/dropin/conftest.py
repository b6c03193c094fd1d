from collections import Counter

import pytest

from qlayers.backends import native
from qlayers.runtime.library import OPERATIONS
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

    def watching(self, run):
        def watched(operation, backward, call):
            # The first two also serve checks and backward formulas, and the third runs only in training mode. Some
            # others have only a forward kernel.
            if operation not in ("hermitian", "norms", "damp_short_rows") and OPERATIONS[operation].backward is None:
                self.passes.append(("backward" if backward else "forward", call))
            run(operation, backward, call)

        return watched

    def taken(self):
        """The numbers of forward and backward passes since the last look."""
        counts = Counter(direction for direction, _ in self.passes)
        self.passes.clear()
        return counts["forward"], counts["backward"]


@pytest.fixture
def kernels(monkeypatch, forgetful):
    spy = Kernels()
    monkeypatch.setattr(native, "run", spy.watching(native.run))
    return spy


@pytest.fixture
def eager(model, inputs, kernels):
    """The results of an ordinary step, and the numbers of fused passes that it took."""
    results, passes = step(model, inputs), kernels.taken()
    assert min(passes) > 0
    return results, passes
