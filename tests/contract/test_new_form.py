"""A link that gives only what it must is right in every function, before it is fast."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.planning.chain.link import POSITIVE, Link
from qlayers.planning.contraction import contract
from qlayers.planning.forms import Matrices
from tests.contract.harness import agree, kets
from tests.contract.kinds import BATCH, DIM
from tests.contract.test_toolbox import FUNCTIONS, VARIANTS


class Diagonal(Link):
    def __init__(self, entries):
        super().__init__((), (entries,), (), entries.shape[:-1], entries.shape[-1], POSITIVE)

    num_kets = None

    def as_matrices(self, planner, packed):
        yield Matrices(contract("...i->...ii", self.cleared(self.own[0], 1)), "hermitian")


@pytest.mark.parametrize("name", FUNCTIONS | VARIANTS)
def test_every_function_reads_it(name):
    function, textbook, others = (FUNCTIONS | VARIANTS)[name]
    agree(
        lambda x, *rest: function(ql.DensityMatrix(Diagonal(x)), *rest),
        lambda x, *rest: textbook(torch.diag_embed(x + 0j), *rest),
        torch.rand(*BATCH, DIM),
        *others(),
    )


def test_the_spectral_functions_read_it():
    state, other = ql.DensityMatrix(Diagonal(torch.rand(3, DIM).softmax(-1))), F.mix(kets(3, 2, DIM))
    for function in (lambda a, b: F.entropy(a), F.fidelity, F.trace_distance):
        torch.testing.assert_close(
            function(state, other), function(ql.DensityMatrix.from_dense(state.to_dense()), other)
        )
