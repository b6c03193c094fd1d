"""A CUDA graph of a frozen net follows `load_state_dict`.

A graph holds addresses. Here a capture only notes the tensors that are read, and later looks at their memory again.
"""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import qlayers as ql
from qlayers.backends import graphs
from qlayers.runtime import executor
from tests.dropin.cases import D, G, V, assert_close
from tests.dropin.test_freeze import only_pools

WORDS = torch.arange(12).view(3, 4)


class Tokens(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.words, self.layer, self.head = ql.ComplexEmbedding(V, D), layer, ql.Measurement(D, G)

    def forward(self, words):
        return self.head(self.layer(self.words(words)))


def after_words(*layers):
    return nn.Sequential(ql.ComplexEmbeddingMixture(V, D), *layers)


NETS = {
    "table of outcomes": lambda: after_words(ql.Measurement(D, G), nn.Linear(G, 2)),
    "povm": lambda: after_words(ql.POVM(D, 3)),
    "unitary": lambda: after_words(ql.Unitary(D), ql.Measurement(D, D, orthonormal=True)),
    "lindblad": lambda: after_words(ql.Lindblad(D, 2), ql.POVM(D, 3)),
    "product vectors": lambda: after_words(ql.Measurement((2, D // 2), G)),
    "recurrence": lambda: Tokens(ql.DensityRNN(D)),
}


def at_random(make):
    net = make().eval()
    for parameter in net.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return net


@contextlib.contextmanager
def capturing():
    with mock.patch.object(graphs, "is_capturing", lambda _: True):
        yield


def tensors_read(net):
    """Capture a call. Return each plain tensor that reached a plan or torch, and that a second capture reads too."""
    calls, bound_for = [[], []], executor.bound_for

    class Noting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result):
                read.extend(getattr(x, "_value", x) for x in tree_leaves(args) if torch.is_tensor(x))
            return result

    def noting(program, arguments, operands, *rest):
        read.extend(x for x in operands if x is not None)
        return bound_for(program, arguments, operands, *rest)

    for read in calls:  # noqa: B007
        with capturing(), Noting(), mock.patch.object(executor, "bound_for", noting):
            net(WORDS)
    numbers = [x for x in calls[0] if x.is_floating_point() or x.is_complex()]
    return [x for x in numbers if x.data_ptr() in {y.data_ptr() for y in calls[1]}]


LOADS = {
    "whole": lambda net, other: net.load_state_dict(other.state_dict()),
    "first layer": lambda net, other: next(net.children()).load_state_dict(next(other.children()).state_dict()),
    "last layer": lambda net, other: [*net.children()][-1].load_state_dict([*other.children()][-1].state_dict()),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_the_memory_that_a_graph_reads_gets_the_new_values(make, load):
    net = at_random(make)
    frozen = ql.freeze(net)
    frozen(WORDS)
    held = tensors_read(frozen)
    assert len(held) > 1
    for _ in range(2):
        other = at_random(make)
        load(net, other)
        load(frozen, other)
        fresh = ql.freeze(net)
        fresh(WORDS)
        assert_close(held, tensors_read(fresh))  # with no call in between, as with a graph
        assert_close(frozen(WORDS), net(WORDS))
    assert [x.data_ptr() for x in tensors_read(frozen)] == [x.data_ptr() for x in held]


def test_nothing_is_kept_from_a_capture_since_its_kernels_do_not_run():
    net = at_random(NETS["table of outcomes"])
    frozen = ql.freeze(net)
    with capturing():
        assert_close(frozen(WORDS), net(WORDS))
    assert not any(layer._memo.values or layer._memo.outcomes for layer in frozen[:2])


def test_kets_from_before_a_load_are_measured_as_they_are():
    net, other = (at_random(lambda: Tokens(ql.functional.mix)) for _ in range(2))
    frozen = ql.freeze(net)
    frozen(WORDS)
    tensors_read(frozen)
    kets = frozen.words(WORDS)
    frozen.load_state_dict(other.state_dict())
    assert_close(frozen.head(ql.functional.mix(kets)), other.head(ql.functional.mix(net.words(WORDS))))


@pytest.mark.parametrize("change", [nn.Module.double, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_captured_net_can_be_cast_and_copied(change):
    net = at_random(lambda: after_words(ql.Measurement(D, G)))
    frozen, other = ql.freeze(net), change(at_random(lambda: after_words(ql.Measurement(D, G))))
    frozen(WORDS)
    tensors_read(frozen)
    changed = change(frozen)
    changed.load_state_dict(other.state_dict())
    assert_close(changed(WORDS), other(WORDS))
    assert only_pools(changed, WORDS)
    assert changed is frozen or torch.allclose(frozen(WORDS), net(WORDS))
