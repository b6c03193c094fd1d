"""`OverlapAttention` against its formula, and in the place of torch's own attention."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import qlayers as ql
from tests.dropin.cases import assert_close, step

B, L, S, E, H = 3, 5, 7, 8, 2
PADDING = torch.arange(S) >= torch.tensor([[7], [4], [1]])
LATER = torch.ones(S, S, dtype=torch.bool).triu(1)


def additive(mask):
    return torch.zeros(mask.shape).masked_fill(mask, -torch.inf) if mask.dtype == torch.bool else mask


def make(**options):
    layer = ql.OverlapAttention(E, H, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.4)
    return layer


def textbook(layer, query, key, value, key_padding_mask=None, attn_mask=None, is_causal=False):
    """Batch first. Returns the output and each head's weights."""
    pieces = zip((query, key, value), layer.in_proj_weight.split(2 * E), layer.in_proj_bias.split(2 * E), strict=True)
    *kets, values = [(x @ weight.T + bias).unflatten(-1, (H, -1)).transpose(1, 2) for x, weight, bias in pieces]
    q, k = [nn.functional.normalize(torch.complex(x[..., ::2], x[..., 1::2]), dim=-1) for x in kets]
    logits = (q @ k.mH).abs().square() * (E // H * layer.log_scale.exp())[:, None, None]
    if key_padding_mask is not None:
        logits = logits + additive(key_padding_mask)[:, None, None]
    if attn_mask is not None or is_causal:
        added = additive(LATER[: query.shape[1]] if is_causal else attn_mask)
        logits = logits + (added if added.ndim == 2 else added.unflatten(0, (B, H)))
    weights = logits.softmax(-1)
    return (weights @ values).transpose(1, 2).flatten(2) @ layer.out_proj.weight.T + layer.out_proj.bias, weights


class Textbook(ql.OverlapAttention):
    def forward(self, *inputs, need_weights, **masks):
        return textbook(self, *inputs, **masks)


MASKS = {
    "none": {},
    "padding": {"key_padding_mask": PADDING},
    "float padding": {"key_padding_mask": additive(PADDING) + torch.linspace(0, 2, S)},
    "causal": {"attn_mask": LATER[:L]},
    "hint": {"attn_mask": additive(LATER[:L]), "is_causal": True, "key_padding_mask": additive(PADDING)},
    "band": {"attn_mask": LATER[:L].triu(3), "key_padding_mask": PADDING},
    "each head": {"attn_mask": torch.rand(B * H, L, S), "key_padding_mask": additive(PADDING)},
}


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_masks_and_weights(masks, batch_first):
    layer, inputs = make(batch_first=batch_first), [torch.randn(B, length, E) for length in (L, S, S)]

    def ours(*xs):
        turned = xs if batch_first else [x.transpose(0, 1) for x in xs]
        output, weights = layer(*turned, average_attn_weights=False, **masks)
        return output if batch_first else output.transpose(0, 1), weights

    def both(function):
        return lambda *xs: torch.cat([x.flatten() for x in function(*xs)])

    assert_close(step(layer, inputs, both(ours)), step(layer, inputs, both(lambda *xs: textbook(layer, *xs, **masks))))


@pytest.mark.parametrize("mask", [LATER[:L].triu(3), LATER[:L] | LATER.T[:L].tril(-2), torch.rand(B * H, L, S)])
@pytest.mark.parametrize("options", [{}, {"need_weights": False, "key_padding_mask": torch.zeros(B, S)}], ids=list)
@pytest.mark.filterwarnings("ignore:.*mismatched key_padding_mask")
def test_a_mask_outranks_the_causal_hint_where_it_does_in_torch(mask, options):
    query, key = torch.randn(L, B, E), torch.randn(S, B, E)
    for layer in (nn.MultiheadAttention(E, H), make()):
        assert_close(*[layer(query, key, key, attn_mask=mask, is_causal=x, **options)[0] for x in (True, False)])


@pytest.mark.parametrize("length", [L, S])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_causal_bias_is_the_mask_that_it_stands_for(bias, length, is_causal):
    layer, query, key = make(), torch.randn(length, 1, E), torch.randn(S, 1, E)
    mask = LATER[-length:] if bias is causal_lower_right else LATER[:length]
    found = layer(query, key, key, need_weights=False, attn_mask=bias(length, S), is_causal=is_causal)[0]
    assert type(found) is torch.Tensor
    assert_close(found, layer(query, key, key, attn_mask=mask)[0])


def test_the_last_projection_is_parametrised_and_never_replaced():
    layer, x = make(batch_first=True), torch.randn(B, S, E)
    with pytest.raises(AttributeError, match=r"register_parametrization.*out_proj_weight"):
        layer.out_proj = nn.Linear(E, E)
    adapter = nn.Linear(E, E)
    nn.utils.parametrize.register_parametrization(layer, "out_proj_weight", adapter)
    output = layer(x, x, x)[0]
    assert_close(output, textbook(layer, x, x, x)[0])
    assert torch.autograd.grad(output.square().sum(), adapter.weight)[0].any()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("kdim", "vdim"), [(E, E), (3, E), (E, 5), (3, 5)])
def test_other_widths_and_no_bias_equal_zeros_in_their_place(bias, kdim, vdim):
    layer, whole = make(bias=bias, kdim=kdim, vdim=vdim, batch_first=True), make(batch_first=True)
    state = {"in_proj_bias": torch.zeros(5 * E), "out_proj_bias": torch.zeros(E)} | layer.state_dict()

    def widened(x):
        return nn.functional.pad(x, (0, E - x.shape[-1]))

    if layer.in_proj_weight is None:
        state["in_proj_weight"] = torch.cat([widened(state.pop(f"{part}_proj_weight")) for part in "qkv"])
    whole.load_state_dict(state)
    inputs = torch.randn(B, L, E), torch.randn(B, S, kdim), torch.randn(B, S, vdim)
    expected = textbook(whole, *map(widened, inputs), PADDING)
    for each in (layer, ql.freeze(layer)):
        assert_close(each(*inputs, PADDING, average_attn_weights=False), expected)
    theirs = nn.MultiheadAttention(E, H, 0.0, bias, kdim=kdim, vdim=vdim).state_dict()
    assert {*layer.state_dict()} == {"log_scale", *[key.replace(".", "_") for key in theirs]}


def test_the_stored_keys_keep_their_order():
    assert [*make().state_dict()] == ["in_proj_weight", "in_proj_bias", "out_proj_weight", "out_proj_bias", "log_scale"]


@pytest.mark.parametrize("batch", [(), (B,), (0,)])
@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}], ids=str)
def test_shapes_are_those_of_torch(batch, options):
    query, key, padding = torch.randn(L, *batch, E), torch.randn(S, *batch, E), torch.zeros(*batch, S).bool()
    shapes = [
        [getattr(x, "shape", None) for x in layer(query, key, key, padding if all(batch) else None, **options)]
        for layer in (make(), nn.MultiheadAttention(E, H))
    ]
    assert shapes[0] == shapes[1]


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("swap_later", [False, True])
@pytest.mark.parametrize("form", [lambda x: x, additive], ids=["bool", "float"])
@pytest.mark.parametrize("causal", [False, True])
def test_inside_an_encoder(swap_later, form, causal):
    """Swapped in later, it is handed nested tensors in eval mode."""

    def encoder(attention):
        torch.manual_seed(1)
        block = nn.TransformerEncoderLayer(E, H, 16, 0.0, batch_first=True)
        if not swap_later:
            block.self_attn = attention
        net = nn.TransformerEncoder(block, 2)
        for each in net.layers:
            each.self_attn = copy.deepcopy(attention)
        return net

    def call(net):
        return lambda x: net(x, form(LATER) if causal else None, form(PADDING))[~PADDING]

    layer, plain, x = make(batch_first=True), Textbook(E, H, batch_first=True), torch.randn(B, S, E)
    plain.load_state_dict(layer.state_dict())
    ours, theirs = encoder(layer), encoder(plain)
    expected = step(theirs, [x], call(theirs))
    assert_close(step(ours, [x], call(ours)), expected, 1e-4)
    with torch.no_grad():
        assert_close([call(ours.eval())(x), call(ql.freeze(ours))(x)], [expected[0]] * 2)
        assert {each.operation for each in ql.explain(call(ours), x)} == {"attention"}


def test_jagged_tensors():
    layer, x = make(batch_first=True), torch.randn(B, S, E)
    jagged = torch.nested.nested_tensor([row[~out] for row, out in zip(x, PADDING, strict=True)], layout=torch.jagged)
    assert_close((jagged + layer(jagged, jagged, jagged)[0]).values(), (x + layer(x, x, x, PADDING)[0])[~PADDING])


def test_an_encoder_compiles_for_any_length():
    block = nn.TransformerEncoderLayer(E, H, 16, 0.0, batch_first=True)
    block.self_attn = make(batch_first=True)
    torch.compiler.reset()
    fast = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, length in [("default", S), ("fail_on_recompile", L)]:
        inputs = torch.randn(B, length, E), PADDING[:, :length].clone()
        with torch.compiler.set_stance(stance):
            found = step(block, inputs, lambda x, padding: fast(x, None, padding, True))
        assert_close(found, step(block, inputs, lambda x, padding: block(x, None, padding, True)))


def test_dropout():
    layer, x = make(dropout=0.25, batch_first=True), torch.randn(50, S, E)
    output, dropped = layer(x, x, x, average_attn_weights=False)
    whole = layer.eval()(x, x, x, average_attn_weights=False)
    assert_close(whole, textbook(layer, x, x, x))
    assert_close(dropped, whole[1] * (dropped != 0) / 0.75)
    assert 0.22 < (dropped == 0).float().mean() < 0.28
    assert not torch.allclose(output, whole[0])


def test_stored_weights_are_float32_under_a_default_of_float64():
    layer, x = make(dropout=0.1, batch_first=True), torch.randn(B, S, E)
    torch.set_default_dtype(torch.float64)
    try:
        assert {each.dtype for each in layer(x, x, x, PADDING, attn_mask=LATER.triu(3))} == {torch.float32}
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_padding_that_holds_nan_and_padding_alone(dropout):
    layer, padding = make(dropout=dropout, batch_first=True), PADDING | torch.tensor([[False], [False], [True]])
    inputs = torch.randn(B, L, E), torch.randn(B, S, E).masked_fill(padding[..., None], torch.nan)
    found = step(layer, inputs, lambda query, key: layer(query, key, key, additive(padding))[0])
    assert all(x.isfinite().all() for x in found)
    assert_close(found[0][-1], layer.out_proj.bias.expand(L, E))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("query", torch.ones(L, B, E + 1)),
        ("query", torch.ones(L, B, E).double()),
        ("key", torch.ones(S, E)),
        ("value", torch.ones(L, B, E)),
        ("key_padding_mask", PADDING.T),
        ("key_padding_mask", PADDING.long()),
        ("attn_mask", LATER),
        ("attn_mask", causal_lower_right(S, S)),
        ("key_padding_mask", causal_upper_left(B, S)),
    ],
)
def test_an_error_names_the_argument(name, wrong):
    arguments = {"query": torch.ones(L, B, E), "key": torch.ones(S, B, E), "value": torch.ones(S, B, E)}
    with pytest.raises((TypeError, ValueError), match=name):
        make()(**arguments | {name: wrong})


@pytest.mark.parametrize(("name", "arguments"), [("num_heads", (E, 3)), ("num_heads", (E, 0)), ("dropout", (E, H, 2))])
def test_bad_sizes(name, arguments):
    with pytest.raises(ValueError, match=name):
        ql.OverlapAttention(*arguments)
