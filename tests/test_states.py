"""States behave like tensors over their batch axes, and like pytrees."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets
from tests.contract.kinds import BATCH, DIM, KINDS, dense, example

every_class = pytest.mark.parametrize("kind", [kind for kind in KINDS if "kets" not in kind])
INDICES = [0, -1, slice(1, None), (1, 2), (slice(None), 0), (..., 1), None, (slice(None), None), ([1, 0], [2, 2])]
INDICES += [torch.tensor([True, False]), torch.tensor([[True, False, True], [False, False, True]]), np.int64(1), ...]


@every_class
def test_indexing_and_iteration(kind):
    state = example(kind)
    matrices = dense(state)
    assert state.batch_shape == BATCH
    assert state.shape == state.to_dense().shape
    for index in INDICES:
        expected = matrices[(*(index if isinstance(index, tuple) else (index,)), slice(None), slice(None))]
        assert isinstance(state[index], ql.DensityMatrix if isinstance(state, ql.DensityMatrix) else type(state))
        assert_close(dense(state[index]), expected)
    assert len(state) == 2
    assert_close([dense(row) for row in state], list(matrices))
    assert_close(dense(F.stack(state.unbind(-1), -1)), matrices)
    assert list(state[:0]) == []


@every_class
def test_only_the_batch_axes_can_be_indexed(kind):
    state = example(kind)
    for index in ((0, 0, 0), (..., 0, 0, slice(None)), (torch.ones(BATCH, dtype=torch.bool), 0)):
        with pytest.raises(IndexError, match=r"indexed over its batch axes, \[2, 3\].*to_dense"):
            state[index]
    with pytest.raises(IndexError, match="out of bounds"):
        state[2]
    with pytest.raises(IndexError, match="batch axes"):
        state.unbind(2)
    with pytest.raises(TypeError, match="no batch axis"):
        iter(state[0, 0])


@every_class
def test_casts_keep_the_imaginary_part(kind):
    state = example(kind)
    assert torch.equal(state.to(torch.bfloat16).to_dense(), state.to_dense())
    for wide in (state.to(torch.float64), state.to(dtype=torch.complex128), state.to(torch.ones(1).double())):
        assert wide.dtype == torch.complex128
        assert_close(wide.to_dense().to(torch.complex64), state.to_dense())
        assert wide.to("cpu").dtype == torch.complex128
    assert state.to("meta", non_blocking=True).device == state.to("meta").to_dense().device == torch.device("meta")
    with pytest.raises(TypeError, match="complex or floating point"):
        state.to(torch.int64)


@every_class
def test_detach(kind):
    build, _, make = KINDS[kind]
    state = build(*[x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in make()])
    assert state.to(torch.float64).to_dense().requires_grad
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves(state.detach()))
    assert_close(state.detach().to_dense(), state.to_dense())


@every_class
def test_copies_pytrees_and_files(kind):
    state, file = example(kind), io.BytesIO()
    leaves, structure = pytree.tree_flatten(state)
    assert all(map(torch.is_tensor, leaves))
    structure = pytree.treespec_loads(pytree.treespec_dumps(structure))
    torch.save(state, file)
    file.seek(0)
    twins, expected = [copy.deepcopy(state), dataclasses.replace(state)], state.to_dense()
    for twin in (*twins, pytree.tree_unflatten(leaves, structure), torch.load(file, weights_only=True)):
        assert torch.equal(twin.to_dense(), expected)


def test_states_pass_through_vmap():
    states, vectors = kets(4, 5, DIM), kets(3, DIM)
    rho = torch.func.vmap(lambda x: F.mix(x, "norm", window=2))(states)
    assert_close(torch.func.vmap(F.measure, (0, None))(rho, vectors), F.measure(rho, vectors))
    assert_close(rho.to_dense(), F.mix(states, "norm", window=2).to_dense())


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        ("product", "ProductState(shape=[2, 3, 6], dims=(2, 3)"),
        ("entangled", "EntangledState(shape=[2, 3, 6], dims=(2, 3)"),
        ("mixture", "DensityMatrix(shape=[2, 3, 6, 6], 3 kets"),
        ("window", "DensityMatrix(shape=[2, 3, 6, 6], 2 kets"),
        ("dense", "DensityMatrix(shape=[2, 3, 6, 6], dense"),
    ],
)
def test_repr(kind, start):
    assert repr(example(kind)) == f"{start}, dtype=torch.complex64, device=cpu)"


@pytest.mark.parametrize("kind", KINDS)
def test_weighted_kets(kind):
    rho = ql.DensityMatrix.from_state(example(kind))
    if rho.num_kets is None:
        with pytest.raises(ValueError, match="to_dense"):
            rho.weighted_kets()
        return
    units, weights = rho.weighted_kets()
    assert weights.shape == (*BATCH, rho.num_kets)
    assert_close((weights[..., None] * units).mT @ units.conj(), rho.to_dense())
    assert_close(units.norm(dim=-1) * weights, weights)


def test_a_sum_turns_dense_when_its_rank_passes_the_dimension():
    parts = [F.mix(kets(2, 2, DIM)) for _ in range(4)]
    assert [sum(parts[:count]).num_kets for count in (1, 2, 3, 4)] == [2, 4, 6, None]
    assert_close(sum(parts).to_dense(), sum(part.to_dense() for part in parts))


@pytest.mark.parametrize("kind", ["mixture", "mixed products", "window", "dense"])
def test_factors(kind):
    rho = example(kind)
    for factor in (3, np.float32(3), torch.tensor(3), torch.tensor([3.0]).bfloat16(), torch.full((2, 1), 3.0).double()):
        for scaled in (factor * rho, rho * factor, rho / (1 / 3) + 0, -(rho * -factor), 9 * rho / factor):
            assert_close(scaled.to_dense(), 3 * rho.to_dense())
    factor = torch.rand(4, 1, 3)
    assert_close((factor * rho[None]).to_dense(), factor[..., None, None] * rho.to_dense())
    assert_close((factor * rho[0, 0]).to_dense(), factor[..., None, None] * rho.to_dense()[0, 0])


def test_a_factor_does_not_change_the_state_it_scales():
    rho = scaled = example("mixture")
    before = rho.to_dense()
    scaled *= torch.tensor(2.0)
    scaled += rho
    assert torch.equal(rho.to_dense(), before)
    assert_close(scaled.to_dense(), 3 * before)


def test_a_product_built_by_hand_may_have_real_factors():
    x, y, vectors = torch.randn(4, 2, requires_grad=True), torch.randn(4, 3), kets(5, DIM)
    found, expected = (F.measure(state, vectors) for state in (ql.ProductState((x, y)), F.tensor_product(x, y)))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(p.sum(), x) for p in (found, expected)))


@every_class
def test_a_state_is_refused_as_a_buffer_at_once(kind):
    module = torch.nn.Module()
    with pytest.raises(TypeError, match="buffer"):
        module.register_buffer("state", example(kind))
    assert not module.state_dict()


def test_a_product_too_large_for_a_tensor_says_so():
    state = F.tensor_product(*kets(70, 2))
    for call in (lambda: state.shape, lambda: F.measure(state)):
        with pytest.raises(ValueError, match="too large"):
            call()
