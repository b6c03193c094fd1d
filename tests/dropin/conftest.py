import functools
from collections import Counter
from types import SimpleNamespace

import pytest

from qlayers.runtime.executor import Bound
from tests.dropin.cases import CASES, Model, make_inputs, step

# These run for checks and backward formulas too, or only in some modes.
HELPING = {"convert_hermitian", "norms", "unique_ids", "damp_short_rows"}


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
    """Counts the passes of plans that run kernels."""

    def __init__(self):
        self.passes = []

    def watching(self, initialise):
        def watched(bound, plan, sizes, device, precision, wanted, *others):
            initialise(bound, plan, sizes, device, precision, wanted, *others)
            names = {stage.operation.name for stage in plan.forward if stage.operation.backward is None}
            if bound.in_one_node and wanted != "reference" and names - HELPING:
                bound.forward = functools.partial(self.note, "forward", plan, precision, bound.forward)
                bound.backward = functools.partial(self.note, "backward", plan, precision, bound.backward)

        return watched

    def note(self, direction, plan, precision, run, tensors):
        self.passes.append((direction, SimpleNamespace(plan=plan, precision=precision)))
        return run(tensors)

    def taken(self):
        """The numbers of forward and backward passes since the last look."""
        counts = Counter(direction for direction, _ in self.passes)
        self.passes.clear()
        return counts["forward"], counts["backward"]


@pytest.fixture
def kernels(monkeypatch, forgetful):
    spy = Kernels()
    monkeypatch.setattr(Bound, "__init__", spy.watching(Bound.__init__))
    return spy


@pytest.fixture
def eager(model, inputs, kernels):
    """The results of an ordinary step, and the numbers of fused passes that it took."""
    results, passes = step(model, inputs), kernels.taken()
    assert min(passes) > 0
    return results, passes
