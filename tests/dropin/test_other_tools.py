"""States under tools that take objects apart: mixed-precision casts, the DataLoader and torch.jit.trace."""

import copy
import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

import qlayers as ql
from qlayers import functional as F
from tests.contract.kinds import DIM, KINDS, dense, example
from tests.dropin.cases import Everything, assert_close, ids, kets


def cast_fields(value):
    """As Lightning's bf16-true treats a module's inputs."""
    if torch.is_tensor(value):
        return value.bfloat16() if value.is_floating_point() else value
    if isinstance(value, tuple):
        return tuple(map(cast_fields, value))
    if dataclasses.is_dataclass(value):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            setattr(value, field.name, cast_fields(getattr(value, field.name)))
    return value


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_survives_a_cast_of_its_fields(kind):
    state, vectors = example(kind), kets(5, DIM)
    for read in (dense, lambda x: F.measure(x, vectors), lambda x: F.overlap(x, x), lambda x: dense(ql.Mixture()(x))):
        assert_close(read(cast_fields(state)), read(state), 2e-2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_data_loader_batches_states(kind):
    states = [example(kind) for _ in range(3)]
    ((batch, labels),) = DataLoader([(state, label) for label, state in enumerate(states)], batch_size=3)
    assert labels.tolist() == [0, 1, 2]
    assert_close(dense(batch), torch.stack([dense(state) for state in states]))


def test_workers_batch_mixtures_of_different_lengths():
    states = [F.mix(kets(length, 8)) for length in (3, 5, 12, 4)]
    found = torch.cat([batch.to_dense() for batch in DataLoader(states, batch_size=2, num_workers=1)])
    assert_close(found, torch.stack([state.to_dense() for state in states]))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["reference", "native"], indirect=True)
def test_jit_trace(backend):
    model = Everything().eval()
    traced, words = torch.jit.trace(model, ids(3, 7)), ids(3, 7)
    assert_close(traced(words), model(words))
