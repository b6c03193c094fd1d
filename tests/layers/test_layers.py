"""The learned layers: what they compute, what stays true while they learn, and how they treat their parameters."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets, ragged_mask
from tests.contract.kinds import DIM, DIMS, KINDS, dense, example
from tests.functional.test_gradients import check_derivatives


def gram(rows):
    return rows @ rows.mH


def born(layer, state):
    return F.measure(state, layer.vectors)


# The class, its arguments, the same call through its public values, and a matrix that must be the identity.
LAYERS = {
    "Measurement(6, 4)": (ql.Measurement, (DIM, 4), born, lambda layer: gram(layer.vectors).diag().diag()),
    "Measurement((2, 3), 4)": (ql.Measurement, (DIMS, 4), born, lambda layer: gram(layer.vectors).diag().diag()),
    "Measurement(6, 4, orthonormal=True)": (ql.Measurement, (DIM, 4, True), born, lambda layer: gram(layer.vectors)),
    "Measurement((2, 3), 5, orthonormal=True)": (ql.Measurement, (DIMS, 5, True), born, lambda m: gram(m.vectors)),
    "Unitary(6)": (ql.Unitary, (DIM,), lambda layer, x: F.evolve(x, layer.matrix), lambda layer: gram(layer.matrix)),
    "Channel(6, 4, 2)": (
        ql.Channel,
        (DIM, 4, 2),
        lambda layer, state: F.apply_channel(state, layer.kraus),
        lambda layer: gram(layer.kraus.mH).sum(0),
    ),
    "Lindblad(6, 2, step_size=0.5, steps=2)": (
        ql.Lindblad,
        (DIM, 2, 0.5, 2),
        lambda layer, state: F.lindblad_step(state, layer.hamiltonian, layer.jumps, 0.5, 2),
        lambda layer: layer(kets(DIM, DIM)).trace().diag(),
    ),
    "POVM(6, 3)": (ql.POVM, (DIM, 3), lambda m, x: F.expectation(x, m.effects), lambda layer: layer.effects.sum(0)),
    "POVM(6, 7, rank=1)": (ql.POVM, (DIM, 7, 1), lambda m, x: F.expectation(x, m.effects), lambda m: m.effects.sum(0)),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def make(name, **options):
    return LAYERS[name][0](*LAYERS[name][1], **options)


def numbers(output):
    return output if torch.is_tensor(output) and not output.is_complex() else torch.view_as_real(dense(output))


def assert_constrained(name, layer):
    matrix = LAYERS[name][3](layer)
    assert_close(matrix, torch.eye(len(matrix), dtype=matrix.dtype))


@every_layer
def test_forward_is_the_function_of_its_public_values(name):
    layer = make(name)
    assert repr(layer) == name
    for kind in KINDS:
        state = example(kind)
        assert_close(numbers(layer(state)), numbers(LAYERS[name][2](layer, state)))


@every_layer
def test_on_every_back_end(device, name):
    layer, states = make(name).to(device), kets(2, 2, DIM).to(device)
    with ql.use_backend("reference"):
        exact = copy.deepcopy(layer).double()
        expected = numbers(exact(F.mix(states.to(torch.complex128))))
    found, upstream = numbers(layer(F.mix(states))), torch.randn_like(expected)
    gradients = torch.autograd.grad(found, list(layer.parameters()), upstream.float())
    exact_gradients = torch.autograd.grad(expected, list(exact.parameters()), upstream)
    assert_close((found, gradients), (expected, exact_gradients), check_dtype=False, rtol=1e-5, atol=1e-5)


@every_layer
def test_derivatives(name):
    layer = make(name, dtype=torch.float64)
    parameters = dict(layer.named_parameters())

    def call(states, *values):
        return numbers(torch.func.functional_call(layer, dict(zip(parameters, values, strict=True)), F.mix(states)))

    check_derivatives(call, kets(2, 2, DIM), *[x.detach() for x in parameters.values()])


@every_layer
def test_learns_a_teacher_and_keeps_its_constraint(name):
    layer, states = make(name), kets(32, DIM)
    target = numbers(make(name)(states)).detach()
    optimizer, losses = torch.optim.AdamW(layer.parameters(), 0.05, fused=True), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = (numbers(layer(states)) - target).square().sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    assert_constrained(name, layer)


@pytest.mark.parametrize("name", list(LAYERS)[2:])
@pytest.mark.parametrize("scale", [0, 1e4])
def test_constraint_and_gradients_survive_zero_and_huge_parameters(name, scale):
    layer = make(name)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=scale)
    assert_constrained(name, layer)
    numbers(layer(kets(3, DIM))).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@every_layer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casts(name, dtype):
    layer, state = make(name, dtype=dtype), example("mixture")
    output = layer(state.to(dtype))
    assert output.dtype == (dtype if torch.is_tensor(output) else state.to(dtype).dtype)
    numbers(output).sum().backward()
    assert all(parameter.grad.dtype == dtype for parameter in layer.parameters())
    assert_close(numbers(output).float(), numbers(layer.float()(state)), rtol=1e-2, atol=1e-5)


@every_layer
def test_meta_construction_copies_and_flat_buffers(name):
    layer, state = make(name, device="meta"), example("product")
    assert layer(state.to("meta")).device.type == "meta"
    layer.to_empty(device="cpu").reset_parameters()
    assert_constrained(name, layer)
    loaded = make(name)
    shifted = {key: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for key, x in layer.state_dict().items()}
    loaded.load_state_dict(shifted, assign=True)
    for twin in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(numbers(twin(state)), numbers(layer(state)))


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith(("Measurement", "POVM"))])
def test_zero_phases_get_a_gradient_at_the_start(name):
    phase = torch.zeros(5, DIM, requires_grad=True)
    make(name)(F.polar(torch.randn(5, DIM), phase))[:, 0].sum().backward()
    assert phase.grad.abs().mean() > 1e-3


def test_starts_from_given_values():
    vectors, unitary, kraus = kets(4, DIM), torch.linalg.qr(kets(DIM, DIM)).Q, ql.Channel(DIM, 2, 5).kraus
    flip, product = torch.eye(DIM).flip(0), F.tensor_product(kets(1, 2), torch.randn(4, 3))
    assert_close(ql.Measurement.from_vectors(vectors).vectors, F.unit(vectors))
    assert_close(ql.Measurement.from_vectors(3 * unitary[:4], orthonormal=True).vectors, unitary[:4])
    assert_close(ql.Unitary.from_matrix(unitary).matrix, unitary)
    assert_close(ql.Unitary.from_matrix(-flip).matrix.real, -flip)
    assert_close(ql.Channel.from_kraus(kraus).kraus, kraus)
    layer = ql.Measurement.from_vectors(product)
    assert (layer.dim, layer.weight.shape) == (DIMS, (4, 5, 2))
    assert_close(layer.vectors, F.unit(product))
    assert_close(F.tensor_product(*layer.factors).to_dense(), layer.vectors)
    assert ql.Measurement.from_vectors(vectors.to(torch.complex128)).weight.dtype == torch.float64


def test_entanglement():
    layer, x, y = ql.Entanglement(*DIMS), kets(4, 2), kets(4, 3)
    state = layer(x, y)
    assert repr(layer) == "Entanglement(2, 3)"
    assert_close(state.to_dense(), F.entangle(x, y, layer.gate).to_dense())
    assert (F.purity(F.partial_trace(state, DIMS, [0])) < 0.999).all()
    ql.Measurement(DIM, 3)(state).sum().backward()
    assert layer.weight.grad.all()
    assert layer.bfloat16()(x, y).dtype == torch.complex64


def test_layers_without_parameters_pass_their_arguments_on():
    amplitude, phase, weights, mask = torch.randn(2, 5, 3), torch.randn(2, 5, 3), torch.rand(2, 5), ragged_mask(2, 5)
    assert torch.equal(
        ql.Superposition()(amplitude, phase, weights, mask), F.superpose(amplitude, phase, weights, mask)
    )
    for window in (None, 2, (1, 3)):
        expected = F.mix(amplitude, weights, mask, window).to_dense()
        assert torch.equal(ql.Mixture(window)(amplitude, weights, mask).to_dense(), expected)
    assert (repr(ql.Mixture()), repr(ql.Mixture([1, 3]))) == ("Mixture()", "Mixture(window=(1, 3))")


def test_layers_chain_in_a_sequential_and_ignore_padding():
    network = nn.Sequential(
        ql.ComplexEmbedding(20, DIM, padding_idx=0),
        ql.Unitary(DIM),
        ql.Mixture(),
        ql.Lindblad(DIM, 1),
        ql.Channel(DIM, 3, 2),
        ql.POVM(3, 4),
        nn.Linear(4, 2),
    )
    assert_close(network(torch.tensor([[4, 9, 0, 0]])), network(torch.tensor([[4, 9]])))
    assert network.bfloat16()(torch.tensor([[4, 9]])).dtype == torch.bfloat16


@pytest.mark.parametrize("integer", [np.int64, torch.tensor])
def test_sizes_may_be_the_integers_of_numpy_or_torch(integer):
    for layer, *sizes in [
        (ql.ComplexEmbeddingBag, 5, 3, -1),
        (ql.Mixture, 2),
        (ql.Measurement, 3, 2),
        (ql.Entanglement, 2, 3),
        (ql.Unitary, 3),
        (ql.Channel, 3, 2, 2),
        (ql.Lindblad, 3, 2),
        (ql.POVM, 3, 2, 2),
    ]:
        built = layer(*map(integer, sizes))
        assert repr(built) == repr(layer(*sizes))
        assert not any(isinstance(value, (np.integer, torch.Tensor)) for value in vars(built).values())
    assert F.partial_trace(kets(DIM), DIMS, np.int64(1)).shape == (3, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", "<c8", "<c16"])
def test_word_vectors_from_an_array(dtype):
    values = kets(5, 4).numpy()
    array = (values if "c" in dtype else values.real).astype(dtype)[::-1]
    array.flags.writeable = False
    layer = ql.ComplexEmbedding.from_pretrained(array, padding_idx=2)
    expected = torch.tensor(array.tolist(), dtype=torch.complex64) * (torch.arange(5) != 2)[:, None]
    assert_close(layer(torch.arange(5)), expected)
    assert layer.phase.requires_grad and not layer.amplitude.requires_grad
    wide = ql.ComplexEmbeddingMixture.from_pretrained(array, dtype=torch.float64, window=2)
    assert wide(torch.arange(5)).dtype == torch.complex128


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_word_vectors_from_a_complex_tensor(dtype):
    table = kets(4, 5).to(dtype).requires_grad_().mH
    layer = ql.ComplexEmbedding.from_pretrained(table, freeze=False)
    assert_close(layer(torch.arange(5)), table)
    assert all(x.requires_grad and x.is_leaf and x.is_contiguous() for x in layer.parameters())


@pytest.mark.parametrize("vectors", [np.ones((2, 3), int), np.array([["a"]]), np.ones(3), [[1.0]], nn.Embedding(2, 3)])
def test_other_word_vectors_are_refused(vectors):
    with pytest.raises((TypeError, ValueError), match="vectors must"):
        ql.ComplexEmbedding.from_pretrained(vectors)
