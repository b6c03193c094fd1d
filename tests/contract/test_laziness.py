"""A state is computed only when it is read. That shows in no value, no gradient and no range of magnitudes."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets
from tests.contract.kinds import DIM, KINDS, MIXED, example
from tests.overrule import at_random

held = ql.DensityMatrix.from_state


def isometry(rows, dim):
    return torch.linalg.qr(kets(rows, dim)).Q


@pytest.mark.parametrize("make", [lambda x: x, held, lambda x: ql.DensityMatrix.from_dense(held(x).to_dense())])
@pytest.mark.parametrize("huge", ["observable", "state"])
def test_a_large_value_hides_no_negative_one(make, huge):
    down, z = torch.tensor([[0.0, 1], [1, 0]]), torch.tensor([1.0, -1]).diag()
    if huge == "observable":
        found = F.expectation(make(down), torch.stack([z, torch.tensor([0, 5e9]).diag()]))
    else:
        found = F.expectation(torch.tensor([1, 5e9]) * held(make(down)), z[None])
    assert_close(found[0, 0], torch.tensor(-1.0))


def by_trace(rho, kraus):
    rho = F.apply_channel(rho, kraus[None])
    return rho / rho.trace()


def by_mixing(rho, kraus):
    return F.mix(F.apply_channel(rho, kraus[None])[None])


def by_conditioning(rho, kraus):
    joint = F.apply_channel(rho, torch.cat([kraus, torch.eye(4)])[None])
    return F.condition(joint, torch.tensor([1.0, 0]), (2, 4), 0)[0]


@pytest.mark.parametrize("step", [by_trace, by_mixing, by_conditioning])
@pytest.mark.parametrize("size", [1, 1e3])
@pytest.mark.parametrize("count", [1, 9])
def test_a_loop_that_renormalises_keeps_its_state(step, size, count):
    operators, rho = size * isometry(27 * 4, 4).reshape(27, 4, 4), F.mix(kets(count, 4))
    expected = rho.to_dense().cdouble()
    for time in range(200):
        kraus = operators[time % 27]
        rho, expected = step(rho, kraus), kraus.cdouble() @ expected @ kraus.cdouble().mH
        expected = expected / expected.trace()
    assert_close(rho.to_dense(), expected.cfloat(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", [1e-3, 1e3])
def test_many_short_or_long_factors(length):
    state = F.tensor_product(*[torch.tensor([length, 0])] * 16)
    for gate, on in (torch.eye(2), 0), (torch.eye(4), (0, 15)):
        assert_close(F.partial_trace(F.evolve(state, gate, on=on), (2,) * 16, 0).trace(), torch.tensor(1.0))
    assert_close(F.mix(state[None], "norm" if length < 1 else None).trace(), torch.tensor(1.0))


@pytest.mark.parametrize("sites", [64, 300])
def test_a_product_of_many_sites(sites):
    factors, layer = torch.rand(sites, 5, 2), ql.Measurement((2,) * sites, 3, scaled=True)
    each = [F.measure(x, vectors).double() for x, vectors in zip(factors, layer.factors, strict=True)]
    expected, state = torch.stack(each).log().sum(0) + sites * math.log(2), F.tensor_product(*factors)
    assert_close(layer(state, log=True), expected.float(), rtol=1e-5, atol=1e-3)
    assert_close(layer(F.mix(state), log=True), (expected.logsumexp(0) - math.log(5)).float(), rtol=1e-5, atol=1e-3)
    assert_close(layer(state), expected.exp().float(), rtol=1e-3, atol=1e-37)


def test_steps_that_are_masked_take_no_powers_of_the_operator():
    kraus, x = (2 * isometry(128, 128))[None].requires_grad_(), kets(4, 120, 128)
    found = F.measure(F.recur(x[:, 0], kraus, x, torch.arange(120) < 10), kets(4, 128))
    assert torch.autograd.grad(found.sum(), kraus)[0].isfinite().all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_a_result_shares_no_memory_with_the_state(kind, mode):
    with mode():
        for rho in held(example(kind)), held(example(kind))[1:], held(example(kind)).materialize():
            expected = rho.to_dense().clone()
            for _ in range(3):
                results = [rho.to_dense(), rho.trace(), F.measure(rho), *(rho.weighted_kets() if rho.num_kets else ())]
                for result in results:
                    result.zero_()
            assert_close(rho.to_dense(), expected)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "kets" not in kind])
def test_a_state_does_not_follow_a_fused_step(kind):
    inputs = KINDS[kind].inputs()
    leaves = [(torch.view_as_real(x) if x.is_complex() else x).clone() for x in inputs]
    learned = [x.requires_grad_() for x in leaves if x.is_floating_point()]
    state = KINDS[kind].build(
        *[torch.view_as_complex(x) if y.is_complex() else x for x, y in zip(leaves, inputs, strict=True)]
    )
    expected = state.to_dense()
    for leaf in learned:
        leaf.grad = torch.randn_like(leaf)
    torch.optim.Adam(learned, 0.05, fused=True).step()
    assert_close(state.to_dense(), expected)


@pytest.mark.parametrize("join", [F.tensor_product, lambda x, y: F.entangle(x, y, torch.ones(2, 2))])
@pytest.mark.parametrize("read", [F.measure, F.purity, F.entropy, lambda rho: F.measure(rho, torch.eye(4) + 1)])
def test_a_nan_in_a_shared_product_stays_out_of_the_mixtures_that_mask_it(join, read):
    x, y, mask = torch.randn(1, 3, 2), torch.randn(1, 3, 2), torch.tensor([[1, 1, 0], [1, 1, 1]])
    expected = read(F.mix(join(x, y), mask=mask))[0]
    x[0, 2] = torch.nan
    assert_close(read(F.mix(join(x, y), mask=mask))[0], expected)


@pytest.mark.parametrize("layout", [{"window": 2}, {"offsets": torch.tensor([0, 2])}], ids=["window", "offsets"])
@pytest.mark.parametrize("seed", range(4))
def test_a_masked_nan_weight_stays_out_of_a_pool_of_mapped_states(layout, seed):
    x, operator, mask = kets(5, 2, 16), kets(16, 16).requires_grad_(), torch.tensor([1, 0, 1, 1, 0]).bool()

    def run(hidden):
        weights = torch.where(mask, torch.arange(1.0, 6), hidden)
        rho = F.mix(F.evolve(F.mix(x), operator), weights, mask, **layout)
        found = torch.cat([F.measure(rho, x[0]), F.overlap(rho, x[0, 0])[:, None], rho.to_dense().real[:, 0]], 1)
        return found, torch.autograd.grad(found.square().sum(), operator)

    with at_random(seed):
        assert_close(run(torch.nan), run(1.0))


def test_no_tokens_through_a_channel():
    rho = F.apply_channel(ql.ComplexEmbeddingMixture(9, 2)(torch.zeros(3, 0, dtype=torch.long)), torch.ones(3, 2, 2))
    assert_close((rho + F.mix(torch.ones(1, 2))).trace(), torch.ones(3))


@pytest.mark.parametrize("make", [F.mix, held, ql.DensityMatrix.from_factors, lambda x: F.mix(x, window=2), F.unit])
def test_an_expanded_input_gets_its_true_gradient(make):
    x, vectors = kets(1, 5, 4).requires_grad_().expand(3, 5, 4), kets(2, 4)
    assert_close(*[torch.autograd.grad(F.measure(make(y), vectors)[1].sum(), y) for y in (x, x.contiguous())])


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("kind", ["product", "entangled", *list(MIXED)[:3]])
def test_a_reentrant_checkpoint_refuses_a_state_whose_gradient_it_would_lose(kind):
    inputs = [x.requires_grad_(x.is_floating_point() or x.is_complex()) for x in KINDS[kind].inputs()]
    head = ql.Measurement(DIM, 3)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(head, KINDS[kind].build(*inputs), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        head(checkpoint(KINDS[kind].build, *inputs, use_reentrant=True))
