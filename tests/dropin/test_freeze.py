"""Frozen nets give the outputs of eval mode, compute once what they can, and never serve stale numbers."""

import contextlib
import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils import _pytree as pytree

import qlayers as ql
from tests.dropin.cases import D, Everything, G, V, assert_close, assert_equal, ids

NETS = {
    "mixture": lambda: nn.Sequential(ql.ComplexEmbeddingMixture(V, D, 0), ql.Measurement(D, G, scaled=True)),
    "three layers": lambda: nn.Sequential(ql.ComplexEmbedding(V, D, 0), ql.Mixture(), ql.Measurement(D, G, True)),
    "windows": lambda: nn.Sequential(ql.ComplexEmbeddingMixture(V, D, 0, window=(1, 3)), ql.POVM(D, G)),
    "evolved": lambda: nn.Sequential(
        ql.ComplexEmbeddingMixture(V, D), ql.Unitary(D), ql.Measurement(D, G), nn.Dropout()
    ),
    "everything": Everything,
}
nets = pytest.mark.parametrize("make", NETS.values(), ids=NETS)


def test_every_layer_gives_its_outputs_in_eval_mode(model, inputs):
    before, frozen = copy.deepcopy(model.state_dict()), ql.freeze(model)
    assert model.training and all(x.requires_grad and type(x) is nn.Parameter for x in model.parameters())
    for _ in range(2):
        assert_close(frozen(*inputs), model.eval()(*inputs))
    assert_equal(list(frozen.state_dict().values()), list(before.values()))


@nets
def test_no_factorisation_is_repeated(make):
    frozen = ql.freeze(make())
    frozen(ids(3, 7))
    with mock.patch.multiple(torch.linalg, qr=None, matrix_exp=None, cholesky_ex=None):
        frozen(ids(2, 5))


def only_pools(frozen, words):
    return {step.operation for step in ql.explain(frozen, words)} <= {"pool", "window_picks", "clamp_probabilities"}


@pytest.mark.parametrize("name", list(NETS)[:3])
def test_words_are_only_pooled_unless_their_table_is_too_large(name):
    net, words = NETS[name](), ids(3, 7)
    for limit, pooled in [(2**20, True), (V * G * 4 - 1, False)]:
        frozen = ql.freeze(net, max_bytes=limit)
        with torch.inference_mode():
            assert_close(frozen(words), net.eval()(words))
            assert only_pools(frozen, words) == pooled


def test_what_a_caller_changes_is_not_served_again(model, inputs):
    frozen = ql.freeze(model)
    expected, layer = frozen(*inputs), frozen.layer
    names = [name for name, x in inspect.getmembers(type(layer)) if isinstance(x, property) and name[0] != "_"]
    for value in filter(torch.is_tensor, pytree.tree_leaves([getattr(layer, name) for name in names])):
        with contextlib.suppress(RuntimeError):
            value.data.zero_()
    assert_equal(frozen(*inputs), expected)


def test_kets_that_a_caller_changes_are_measured():
    net, words = NETS["three layers"]().eval(), ids(3, 7)
    frozen = ql.freeze(net)
    with torch.inference_mode():
        assert_close(frozen[1:](frozen[0](words).add_(1)), net[1:](net[0](words) + 1))


def test_autocast_of_the_first_call_does_not_last():
    net, words = NETS["mixture"]().eval(), ids(3, 7)
    frozen = ql.freeze(net)
    with torch.autocast("cpu", torch.bfloat16):
        frozen(words)
    assert_close(frozen(words), net(words))


def test_gradients_reach_the_inputs():
    net, words, weights = NETS["mixture"]().eval(), ids(3, 7), torch.rand(3, 7, requires_grad=True)
    frozen = ql.freeze(net)
    with torch.inference_mode():
        frozen(words)

    def gradient(model, leaf):
        return torch.autograd.grad(model[1](model[0](words, weights)).square().sum(), leaf)

    assert_close(gradient(frozen, weights), gradient(net, weights))


@nets
def test_it_is_saved_and_copied_without_its_tables(make):
    frozen, words, file = ql.freeze(make()), ids(3, 7), io.BytesIO()
    size, expected = len(pickle.dumps(frozen)), frozen(words)
    assert len(pickle.dumps(frozen)) < size + 500
    torch.save(frozen, file)
    file.seek(0)
    for twin in (copy.deepcopy(frozen), torch.load(file, weights_only=False)):
        assert_equal(twin(words), expected)


@nets
def test_threads_share_it(make):
    net, batches = make().eval(), [ids(3, 7) for _ in range(8)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(ql.freeze(net), batches)), list(map(net, batches)))


def test_it_compiles_and_exports():
    net, other, words = NETS["mixture"]().eval(), NETS["mixture"]().eval(), ids(3, 7)
    frozen = ql.freeze(net)
    frozen(words)
    torch.compiler.reset()
    fast = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    assert_close([fast(words), torch.export.export(frozen, (words,)).module()(words)], [net(words)] * 2)
    frozen.load_state_dict(other.state_dict())
    assert_close(fast(words), other(words))


def test_every_layer_compiles_frozen():
    net, words = Everything().eval(), ids(3, 7)
    assert_close(torch.compile(ql.freeze(net), backend="eager", fullgraph=True)(words), net(words))


def test_methods_that_torch_writes_in_python_compile():
    weight = ql.freeze(nn.Linear(4, 4)).weight

    def read(x):
        return x.split(2)[0], x.unflatten(0, (2, 2)), x.norm(), 1 - x, x**2, x.T[len(x) - 1]

    assert_close(torch.compile(read, backend="aot_eager", fullgraph=True)(weight), read(weight.clone()))


@pytest.mark.parametrize("name", ["three layers", "evolved"])
def test_an_exported_program_holds_the_tables_as_they_are_then(name):
    net, words = NETS[name]().eval(), ids(3, 7)
    frozen = ql.freeze(NETS[name]())
    frozen(words)
    frozen.load_state_dict(net.state_dict())
    with ql.use_backend("reference"):
        program = torch.export.export(frozen, (words,))
    assert not any(
        node.users for node in program.graph.nodes if node.name in program.graph_signature.inputs_to_parameters
    )
    assert name != "three layers" or [V, G] in [list(x.shape) for x in program.constants.values()]
    assert_close([program.module()(words), frozen(words)], [net(words)] * 2)


def test_a_recurrence_and_dense_states_export_at_any_size():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.markov, self.measurement = ql.HiddenMarkov(V, D), ql.Measurement(D, G)

        def forward(self, words):
            found, last = self.markov.observe(words)
            return found, self.markov.predict(last), self.measurement(ql.DensityMatrix.from_dense(last.to_dense()))

    frozen, other, free = ql.freeze(Net()), ids(5, 12), torch.export.Dim.DYNAMIC
    with ql.use_backend("reference"):
        program = torch.export.export(frozen, (ids(64, 7),), dynamic_shapes=[{0: free, 1: free}])
    assert_close(program.module()(other), frozen(other))


def test_a_module_that_holds_results():
    net, words = NETS["mixture"](), ids(3, 5)
    prune.l1_unstructured(net[1], "weight", 0.3)
    net.last = net[0](words)
    assert_close(ql.freeze(net)(words), net.eval()(words))
