"""A form that gives only what it must is right in every function, before it is fast."""

from dataclasses import dataclass

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.states.base import register_state
from tests.contract.harness import agree, kets
from tests.contract.kinds import BATCH, DIM
from tests.contract.test_toolbox import FUNCTIONS, VARIANTS


@register_state
@dataclass(eq=False, repr=False)
class Diagonal(ql.DensityMatrix):
    entries: torch.Tensor  # complex [..., D]

    @property
    def shape(self):
        return torch.Size((*self.entries.shape, self.entries.shape[-1]))

    @property
    def _held(self):
        return self.entries

    def _map(self, function):
        return Diagonal(function(self.entries, 1))

    def _to_dense(self):
        return torch.diag_embed(self.entries)


@pytest.mark.parametrize("name", FUNCTIONS | VARIANTS)
def test_every_function_reads_it(name):
    function, textbook, others = (FUNCTIONS | VARIANTS)[name]
    agree(
        lambda x, *rest: function(Diagonal(x + 0j), *rest),
        lambda x, *rest: textbook(torch.diag_embed(x + 0j), *rest),
        torch.rand(*BATCH, DIM),
        *others(),
    )


def test_the_spectral_functions_read_it():
    state, other = Diagonal(torch.rand(3, DIM).softmax(-1) + 0j), F.mix(kets(3, 2, DIM))
    for function in (lambda a, b: F.entropy(a), F.fidelity, F.trace_distance):
        torch.testing.assert_close(
            function(state, other), function(ql.DensityMatrix.from_dense(state.to_dense()), other)
        )
