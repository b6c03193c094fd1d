"""`attention` against the textbook, for every kind of state, and its kernels against their formula."""

import pytest
import torch

import qlayers as ql
from qlayers import functional as F
from qlayers.ops.sequence.attention import ATTENTION
from qlayers.runtime.programs import run
from tests.contract.harness import agree, evaluate, kets, ragged_mask
from tests.contract.kinds import BATCH, DIM, KINDS, example, projector
from tests.records import check


def weights(rho, sigma, mask, scale, causal=False):
    logits = torch.einsum("...iab,...jba->...ij", rho, sigma).real * torch.as_tensor(scale)[..., None, None]
    seen = torch.ones(logits.shape[-2:], dtype=torch.bool)
    seen = (seen.tril() if causal else seen) & (True if mask is None else mask[..., None, :])
    powers = torch.where(seen, logits.exp(), 0)
    total = powers.sum(-1, True)
    return powers / torch.where(total == 0, 1, total)


def textbook(query, key, value, mask, scale, causal=False):
    return weights(projector(query), projector(key), mask, scale, causal).to(value.dtype) @ value


def ours(query, key, value, mask, scale, causal=False):
    return F.attention(query, key, value, mask, scale=scale, causal=causal)


def sample(batch, positions, tokens, dim, features, real=False):
    sizes = {"batch": batch, "positions": positions, "tokens": tokens, "dim": dim, "second_dim": features}
    return ATTENTION.sample(
        sizes, ("overlap", False), [torch.float32 if real else torch.complex64] * 2 + [torch.float32] * 3 + [torch.bool]
    )


@pytest.mark.parametrize("role", ["query", "key", "both", "value"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_state(kind, role):
    build, dense, inputs = KINDS[kind]
    mask = torch.tensor([[True, False, True], [False, True, True]])
    causal = role != "both"  # which would rest a token's whole gradient on one difference of two values

    def arguments(state, other, value):
        states = {"query": (state, other), "key": (other, state), "both": (state, state), "value": (other, other)}
        return *states[role], state if role == "value" else value

    def found(other, value, scale, *xs):
        query, key, value = arguments(build(*xs), other, value)
        if role != "value":
            return ours(query, key, value, mask, scale, causal)
        return ours(query, key, ql.DensityMatrix.from_state(value), mask, scale, causal).to_dense().flatten(-2)

    def expected(other, value, scale, *xs):
        query, key, value = arguments(dense(*xs), projector(other), value)
        return weights(query, key, mask, scale, causal).to(value.dtype) @ value.flatten(2)

    agree(found, expected, kets(*BATCH, DIM), torch.randn(*BATCH, 4), torch.tensor([3.0, -2.0]), *inputs())


@pytest.mark.parametrize(
    "shapes",
    [
        [(), (), (), (), ()],
        [(2, 3), (2, 3), (2, 3), (2, 1), (3,)],
        [(2, 3), (), (), (), ()],
        [(2, 3), (1, 3), (3,), (1, 1), (3,)],
        [(2, 3), (2, 1), (2, 1), (2, 1), (2, 1)],
        [(2, 3), (), (), (2, 1), ()],
        [(), (2, 1), (1, 3), (), ()],
        [(1,), (1,), (1,), (4,), ()],
        [(2, 3), (3,), (3,), (3,), (1,)],
        [(0,), (), (), (), ()],
    ],
    ids=str,
)
@pytest.mark.parametrize("causal", [False, True])
def test_batch_axes_broadcast(shapes, causal):
    query, key, value, mask, scale = shapes
    inputs = kets(*query, 4, 3), kets(*key, 5, 3), kets(*value, 5, 2), ragged_mask(*mask, 5), torch.rand(scale) + 3
    agree(ours, textbook, *inputs, causal)


@pytest.mark.parametrize("dim", [2, 24], ids=["matrices", "kets"])
def test_mixtures_attend_to_mixtures_with_nan_under_the_mask(dim):
    """Small matrices go through the kernel. Of large ones the kets' products and the weights are stored."""
    mask = ragged_mask(3, 7)

    def spoil(x):
        return torch.where(mask[..., None, None], x, x.detach() * torch.nan)

    def found(*xs):
        query, key, value = xs[0], *[x + (spoil(x) - x).detach() for x in xs[1:]]
        return ours(F.mix(query), F.mix(key), F.mix(value), mask, 5.0).to_dense().flatten(-2)

    def expected(*xs):
        query, key, value = [projector(x).mean(-3) for x in xs]
        return weights(query, key, mask, 5.0).to(value.dtype) @ value.flatten(-2)

    agree(found, expected, kets(5, 2, dim), kets(3, 7, 2, dim), kets(3, 7, 2, dim))


@pytest.mark.parametrize("form", [lambda x: x, torch.real, lambda x: F.tensor_product(x, x[..., :2])])
def test_nothing_under_the_mask_is_read(device, form):
    query, key, value, mask = kets(2, 4, 3), kets(2, 5, 3), torch.randn(2, 5, 3), ragged_mask(2, 5)

    def function(query, key, value, mask):
        return ours(query if form is torch.real else form(query), form(key), value, mask, 4.0)

    clean, upstream = evaluate(function, [query, key, value, mask], device=device)
    key[~mask], value[~mask] = torch.nan, torch.inf
    assert all(map(torch.equal, evaluate(function, [query, key, value, mask], upstream, device)[0], clean))
    assert not any(x[-1].any() for x in clean)


@pytest.mark.parametrize("batch", [1, 16])
def test_lengths_do_not_matter_and_a_nan_that_counts_shows(batch):
    query, key, value = kets(batch, 4, 3), kets(batch, 5, 3), torch.randn(batch, 5, 3)
    query[:, 0], key[:, 1] = 0, 0
    expected = agree(ours, textbook, query, key, value, None, 4.0)[0]
    torch.testing.assert_close(ours(query * 1e-30, key * 1e30, value, None, 4.0), expected)
    key[0, 2, 0] = torch.nan
    found = ours(query, key, value, None, 4.0)
    assert found[0].isnan().all() and not found[1:].isnan().any()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 70, 83, 9, 5), ("overlap", True)),
        ((1, 20, 35, 37, 67), ("overlap", False)),
        ((1, 35, 20, 70, 3, True), ("overlap", True)),
        ((1, 20, 35, 70, 3, True), ("dot", False)),
    ],
    ids=str,
)
def test_several_tiles(device, sizes, options):
    check(ATTENTION, sample(*sizes), options, device=device)


def test_extreme_logits(device):
    """A bias of -∞ is a mask. The lowest finite one is not, though it swallows the scores."""
    query, key, value, scale, bias, _ = [x.to(device) for x in sample(3, 4, 40, 3, 2)]
    bias[0], bias[1], bias[2], scale[2] = -torch.inf, torch.finfo().min, 0, 1e6
    found = run(ATTENTION, query, key, value.requires_grad_(), scale, bias, None, "overlap", False)
    nearest = (query[2] @ (key[2] / key[2].norm(dim=-1, keepdim=True)).mH).abs().argmax(-1)
    torch.testing.assert_close(found, torch.stack([0 * found[0], value[1].mean(0).expand(4, 2), value[2, nearest]]))
    found[:2].sum().backward()
    torch.testing.assert_close(value.grad.sum(1).cpu(), torch.tensor([[0.0, 0], [4, 4], [0, 0]]))


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(device, wanted):
    operands = [x.to(device) for x in sample(2, 3, 5, 3, 2)]

    def gradient(places):
        leaves = [x.detach().requires_grad_(place in places) for place, x in enumerate(operands)]
        return torch.autograd.grad(run(ATTENTION, *leaves, "overlap", False).square().sum(), leaves[wanted])

    torch.testing.assert_close(gradient([wanted]), gradient(range(5)))


@pytest.mark.parametrize("state", [lambda x: x, lambda x: F.mix(x, window=2)], ids=["kets", "mixtures"])
def test_no_scores_are_saved(state):
    x, saved = kets(500, 3).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        ours(state(x), state(x), x, None, 3.0, True)
        ours(state(x), state(x), F.mix(x, window=2), None, 3.0)
    assert 0 < max(saved) < 4 * 50 * len(x)


def test_precisions():
    query, key, value = kets(2, 3, 4).cdouble(), kets(2, 5, 4).cdouble(), torch.randn(2, 5, 3).double()
    leaves = [x.requires_grad_() for x in (query, key, value, torch.tensor(2.0).double())]
    assert torch.autograd.gradgradcheck(lambda *xs: ours(*xs[:3], None, xs[3], True), leaves, fast_mode=True)
    halves = [x.real.bfloat16() for x in leaves[:3]]
    expected = textbook(*[x.float() for x in halves], None, 2.0).bfloat16()
    torch.testing.assert_close(ours(*halves, None, 2), expected)


def test_one_graph_serves_every_length():
    def function(x, value, mask, scale):
        state = ql.DensityMatrix.from_state(x) / 2
        return ours(x, state, value, mask, scale)

    torch.compiler.reset()
    fast = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, (batch, length) in [("default", (5, 7)), ("fail_on_recompile", (6, 9))]:
        inputs = kets(batch, length, 3), torch.randn(batch, length, 4), ragged_mask(batch, length), torch.rand(batch)
        with torch.compiler.set_stance(stance):
            found, upstream = evaluate(fast, inputs)
        torch.testing.assert_close(found, evaluate(function, inputs, upstream)[0])


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("query", kets(DIM)),
        ("query", example("dense").to_dense()),
        ("query", example("dense")[0, 0]),
        ("key", kets(2, 3, 5)),
        ("key", kets(4, 3, DIM)),
        ("key", kets(2, 3, DIM).cdouble()),
        ("value", torch.randn(2, 4, 2)),
        ("value", torch.ones(2, 3, 2).long()),
        ("value", example("product")),
        ("mask", torch.ones(2, 3)),
        ("mask", torch.ones(2, 3, 3).bool()),
        ("mask", torch.ones(2, 4).bool()),
        ("scale", None),
        ("scale", torch.tensor(1j)),
        ("scale", torch.ones(3)),
        ("scale", torch.ones(2, 1, 1)),
        ("causal", torch.ones(3, 3)),
    ],
)
def test_an_error_names_the_argument(name, wrong):
    arguments = {"query": kets(2, 3, DIM), "key": kets(2, 3, DIM), "value": torch.randn(2, 3, 2), "scale": 1}
    with pytest.raises((TypeError, ValueError), match=name):
        F.attention(**arguments | {name: wrong})


def test_nan_in_the_padding_of_self_attention_reaches_no_gradient():
    layer, x, padding = ql.OverlapAttention(8, 2, batch_first=True), torch.randn(2, 5, 8), torch.rand(2, 5) < 0.4
    found, expected = (
        torch.autograd.grad(layer(each, each, each, padding)[0][~padding].sum(), list(layer.parameters()))
        for each in (x.masked_fill(padding[..., None], torch.nan), x)
    )
    torch.testing.assert_close(found, expected)
