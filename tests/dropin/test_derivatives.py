"""torch.func, forward mode and second derivatives, with no back end chosen. Ordinary fused steps are the judge."""

import copy

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import qlayers as ql
from qlayers import functional as F
from tests.dropin.cases import D, G, Model, assert_close, kets, loss_of, make_inputs, step, widened


def parameters_of(model):
    return {key: value.detach() for key, value in model.named_parameters()}


def loss_function(model):
    return lambda parameters, inputs: loss_of(func.functional_call(model, parameters, inputs))


def gradients(model, inputs):
    return step(model, inputs)[1 : 1 + len(parameters_of(model))]


def inner(first, second):
    return sum((x * y).sum() for x, y in zip(pytree.tree_leaves(first), pytree.tree_leaves(second), strict=True))


def test_gradients_for_each_sample(model, inputs):
    found = func.vmap(func.grad(loss_function(model)), (None, 0))(parameters_of(model), inputs)
    each = [gradients(model, pytree.tree_map(lambda x, row=row: x[row], inputs)) for row in range(3)]
    assert_close(found, [torch.stack(rows) for rows in zip(*each, strict=True)])


def test_an_ensemble(name, inputs):
    models = [Model(name), Model(name)]
    stacked = func.stack_module_state(models)[0]
    found = func.vmap(lambda parameters: func.functional_call(models[0], parameters, inputs))(stacked)
    assert_close(found, torch.stack([model(*inputs) for model in models]))


def test_jacobians(name, model):
    inputs = make_inputs(name, 1, 3)
    output, leaves = model(*inputs), list(model.parameters())
    basis = torch.eye(output.numel()).view(-1, *output.shape)
    rows = [torch.autograd.grad(output, leaves, row, retain_graph=True) for row in basis]
    expected = [torch.stack(parts) for parts in zip(*rows, strict=True)]
    assert_close(torch.autograd.grad(output, leaves, basis, is_grads_batched=True), expected)
    for jacobian in (func.jacrev, func.jacfwd):
        found = jacobian(lambda parameters: func.functional_call(model, parameters, inputs).flatten())
        assert_close(found(parameters_of(model)), expected)


def test_forward_mode(model, inputs):
    parameters = parameters_of(model)
    direction = pytree.tree_map(torch.randn_like, parameters)
    with forward_ad.dual_level():
        loss = loss_function(model)(pytree.tree_map(forward_ad.make_dual, parameters, direction), inputs)
        found = forward_ad.unpack_dual(loss).tangent
    expected = gradients(model, inputs)
    assert (
        abs(found - inner(expected, direction))
        <= 2e-5 * (inner(expected, expected) * inner(direction, direction)) ** 0.5
    )


def test_a_tangent_on_the_upstream_gradient_is_not_dropped():
    x, vectors, upstream, tangent = kets(3, D).requires_grad_(), kets(G, D), *torch.randn(2, 3, G)
    output = F.measure(x, vectors)
    (expected,) = torch.autograd.grad(output, x, tangent, retain_graph=True)
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(output, x, forward_ad.make_dual(upstream, tangent))
        assert_close(forward_ad.unpack_dual(gradient).tangent, expected)


def test_hessian_times_a_vector_against_finite_differences(model, inputs, kernels):
    parameters, leaves = parameters_of(model), list(model.parameters())
    direction = pytree.tree_map(torch.randn_like, parameters)

    def gradient_at(distance):
        moved = copy.deepcopy(model).double()
        moved.load_state_dict({key: x.double() + distance * direction[key].double() for key, x in parameters.items()})
        return gradients(moved, widened(inputs))

    expected = [(x - y) / 2e-7 for x, y in zip(gradient_at(1e-7), gradient_at(-1e-7), strict=True)]
    kernels.taken()
    first = torch.autograd.grad(loss_of(model(*inputs)), leaves, create_graph=True)
    assert kernels.taken()[0] > 0
    assert_close(torch.autograd.grad(inner(first, direction), leaves), expected)
    slope = func.grad(loss_function(model))
    assert_close(func.jvp(lambda x: slope(x, inputs), (parameters,), (direction,))[1], expected)


def test_a_forced_back_end_does_not_stand_in_the_way():
    x, vectors = kets(3, D), kets(G, D)
    with ql.use_backend("native"):
        assert_close(func.vmap(F.measure, (0, None))(x, vectors), F.measure(x, vectors))


def test_vmap_still_checks_ids():
    with pytest.raises(IndexError, match="num_embeddings"):
        func.vmap(ql.ComplexEmbedding(5, D))(torch.tensor([[1], [5]]))


def test_vmap_over_lazy_conjugates():
    def function(x, vectors):
        return F.measure(F.mix(x.conj()), vectors.conj())

    x, vectors = kets(2, 3, 7, D), kets(2, G, D)
    assert_close(func.vmap(function)(x, vectors), torch.stack(list(map(function, x, vectors))))
