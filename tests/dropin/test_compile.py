"""torch.compile. `aot_eager` traces forward and backward as inductor does, and generates no code."""

import copy
import threading

import pytest
import torch
from torch import nn

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import D, E, G, Model, V, assert_close, ids, kets, make_inputs, step, tokens


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # Unequal sizes must not share a symbol, and a graph cached by older code must not stand in for today's.
    with (
        torch.fx.experimental._config.patch(use_duck_shape=False),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        yield


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True} | options)


def compiled_once(function, **options):
    """Compile for dynamic shapes at the first call, and fail if a later one would compile again."""
    fast, stances = compiled(function, dynamic=True, **options), ["default"]

    def call(*inputs):
        with torch.compiler.set_stance(stances.pop() if stances else "fail_on_recompile"):
            return fast(*inputs)

    return call


def test_one_graph_serves_every_batch_and_length(name, model, kernels):
    fast = compiled_once(model)
    for sizes in [(3, 7), (5, 12), (2, 19)]:
        inputs = make_inputs(name, *sizes)
        kernels.taken()
        found, passes = step(model, inputs, fast), kernels.taken()
        assert min(passes) > 0
        assert_close(found, step(model, inputs))


STATES = {
    "mixture": lambda x: F.mix(x, "norm"),
    "window": lambda x: F.mix(x, window=2),
    "matrix": lambda x: ql.DensityMatrix.from_dense(F.mix(x).to_dense()),
    "product": lambda x: F.tensor_product(x[..., :2], x[..., 3:]),
    "entangled": lambda x: F.entangle(x[..., :2], x[..., 3:], x[0, :2, :3]),
}


@pytest.mark.parametrize("make", STATES.values(), ids=STATES)
def test_states_leave_one_graph_and_enter_another(make):
    head, inputs = ql.Measurement(D, G), [kets(3, 7, D)]
    first, second = compiled(make), compiled(head)
    assert_close(step(head, inputs, lambda x: second(first(x))), step(head, inputs, lambda x: head(make(x))))


def test_spectra():
    def spectra(x, weights, mask):
        rho, sigma = F.mix(x, weights, mask), F.mix(x[:, :2])
        entanglement = F.entanglement_entropy(x[:, 0], (2, 3))
        return torch.stack([F.entropy(rho), F.trace_distance(rho, sigma), F.purity(rho), entanglement], -1)

    nothing, inputs = nn.Module(), tokens(3, 7)
    assert_close(step(nothing, inputs, compiled(spectra)), step(nothing, inputs, spectra))


def test_use_backend_around_a_compiled_call(kernels):
    model, inputs = Model("measurement"), make_inputs("measurement")
    fast, expected = compiled(model), step(model, inputs)
    kernels.taken()
    for backend, passes in [("native", (1, 1)), ("reference", (0, 0)), ("native", (1, 1))]:
        with ql.use_backend(backend):
            assert_close(step(model, inputs, fast), expected)
        assert kernels.taken() == passes
    with ql.use_backend("reference"):  # another thread keeps its own choice
        other = threading.Thread(target=step, args=(model, inputs, fast))
        other.start()
        other.join()
    assert kernels.taken() == (1, 1)


def test_use_backend_inside_a_compiled_function(kernels):
    head, inputs = ql.Measurement(D, G), [kets(3, D)]

    def both(x):
        with ql.use_backend("reference"):
            slow = head(x)
        return slow + head(x)

    found = step(head, inputs, compiled(both))
    assert kernels.taken() == (1, 1)
    assert ql.active_backend() == "native"
    assert_close(found, step(head, inputs, both))


def test_double_precision_takes_the_reference_unless_that_is_forbidden():
    head, state = ql.Measurement(D, G).double(), kets(3, D).cdouble()
    fast = compiled(head)
    assert_close(fast(state), head(state), 1e-12)
    with ql.use_backend("native"), pytest.raises(RuntimeError, match="float64"):
        fast(state)


def test_conjugated_views():
    def function(x, vectors):
        return F.measure(F.mix(x.conj()), vectors.mH) + F.measure(F.superpose(x.imag, x.real).conj(), vectors.mT)

    nothing, inputs = nn.Module(), [kets(3, 7, D).conj(), kets(D, G)]
    assert_close(step(nothing, inputs, compiled(function)), step(nothing, inputs, function))


def test_autocast_reaches_both_passes(kernels):
    model, inputs = Model("measurement"), make_inputs("measurement")
    kernels.taken()
    step(model, inputs, torch.autocast("cpu", torch.bfloat16)(compiled(model)))
    assert [call.precision for _, call in kernels.passes] == ["bfloat16"] * 2


def test_inference_keeps_nothing_for_a_backward_pass(kernels):
    head, state = ql.Measurement(D * E, G), F.tensor_product(kets(3, D), kets(3, E))
    expected = head(state)
    kernels.taken()
    with torch.inference_mode():
        assert_close(compiled(head)(state), expected)
    assert [call.plan.saved for _, call in kernels.passes] == [[]]


def test_inductor_trains_a_whole_model(kernels):
    model = nn.Sequential(
        ql.ComplexEmbedding(V, D, padding_idx=0), ql.Mixture(), ql.Measurement(D, G), nn.BatchNorm1d(G), nn.Linear(G, 2)
    )
    twin, fast = copy.deepcopy(model), compiled_once(model, backend="inductor")
    for sizes in [(8, 7), (9, 12)]:
        words = ids(*sizes)
        kernels.taken()
        found = step(model, [words], fast)
        assert kernels.taken() == (2, 2)
        assert_close(found, step(twin, [words]))
    words[0, 0] = V
    with pytest.raises((RuntimeError, IndexError), match="num_embeddings"):
        fast(words)


def test_inductor_does_not_overwrite_what_the_users_code_saves():
    """Its backward pass takes a complex tensor and a real view of it for two buffers. `aot_eager` never shows that."""
    layers = nn.ModuleList([ql.ComplexEmbeddingBag(V, D), ql.Unitary(D)])
    words, scales = ids(8, 7), torch.randn(8, D, 2)

    def function(x):
        bag = layers[0](words)
        results = bag, F.superpose(x), F.unit(x[:, 0]), layers[1](bag), F.mix(x).to_dense()[:, 0]
        return sum(torch.view_as_real(result).square() * scales for result in results)

    inputs = [kets(8, 7, D)]
    assert_close(step(layers, inputs, compiled(function, backend="inductor")), step(layers, inputs, function))
    assert torch._functorch.config.donated_buffer  # other graphs keep torch's setting


def test_inductor_does_not_read_a_complex_tensor_before_a_view_of_it_is_written():
    """The backward pass of QR writes to a diagonal. In a larger graph the order may happen to be right."""
    layer, inputs = ql.Unitary(D), [kets(5, 4, D)]

    def function(x):
        return torch.view_as_real(layer(x) @ torch.linalg.qr(x[:2].flatten(0, 1)[:D]).Q).square()

    def written(z, w):
        product = z @ w
        total = product + product.mH
        total.diagonal().real.mul_(0.5)
        return total @ w

    assert_close(step(layer, inputs, compiled(function, backend="inductor")), step(layer, inputs, function), 1e-4)
    z, w = kets(D, D), kets(D, D)  # the workaround lasts for the process, so it serves this graph too
    assert_close(compiled(written, backend="inductor")(z, w), written(z, w))
