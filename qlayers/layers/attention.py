"""Several heads of attention by overlap, in the place of `nn.MultiheadAttention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from qlayers.functional.attending import Rule, attend, overlaps_of_kets, weighted_sum
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import Device
from qlayers.ops.formulas import under_mask
from qlayers.ops.sequence.attention import counting, weights_of
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.tensors import may_hold, runs_eagerly
from qlayers.states.base import in_precision_of


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


def _is_causal_bias(value: object) -> bool:
    """`torch.nn.attention.bias.CausalBias` is a tensor whose entries mean nothing. Importing it would take seconds."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "seq_len_kv")


def _from_causal_bias(bias: Any, length: int, count: int, device: torch.device) -> Tensor | None:
    """The mask that it stands for, or None for the usual causal one, which needs no tensor."""
    if (bias.seq_len_q, bias.seq_len_kv) != (length, count):
        raise ValueError(f"attn_mask must have the shape {[length, count]}, got {[bias.seq_len_q, bias.seq_len_kv]}")
    if bias.variant.name == "UPPER_LEFT" or length == count:
        return None
    return torch.ones(length, count, dtype=torch.bool, device=device).triu_(1 + count - length)


def _mask_or_bias(
    name: str, value: object, shapes: list[tuple[int, ...]], owner: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """One of torch's masks, as where tokens count or as what is added to their logits."""
    if value is None:
        return None, None
    if _is_causal_bias(value):
        raise TypeError(f"{name} must be an ordinary tensor, got a CausalBias; pass that as attn_mask")
    given = checks.tensor(name, value)
    checks.same_device(name, given, "query", owner)
    if not any([given.ndim == len(shape) and tuple(given.shape) == shape for shape in shapes]):
        wanted = " or ".join([str(list(shape)) for shape in shapes])
        raise ValueError(f"{name} must have the shape {wanted}, got {list(given.shape)}")
    if given.dtype == torch.bool:
        return ~given, None
    if not given.is_floating_point():
        raise TypeError(f"{name} must be bool, true where a token is left out, or floating point, got {given.dtype}")
    return None, in_precision_of(owner, given)


def _is_causal(mask: Tensor) -> bool:
    """It looks only where that waits for no device and fixes no trace."""
    if mask.ndim != 2 or not mask.is_cpu or mask.requires_grad or not runs_eagerly(mask):
        return False
    return torch.equal(mask, torch.full_like(mask, True if mask.dtype == torch.bool else -torch.inf).triu_(1))


def _joined(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second if first.dtype == torch.bool else first + second


class OverlapAttention(Learned):
    """Multi-head attention whose scores are overlaps of kets. It takes and returns what `nn.MultiheadAttention` does.

    Each head projects queries and keys to complex kets of D = embed_dim / num_heads entries, and weighs the values by
    softmax(D · exp(log_scale) · |⟨q|k⟩|²). It stores no scores, unless weights are returned or dropped out, or
    `attn_mask` is not causal. A query for which no key counts gets zero weights.

    Args:
        embed_dim: E. The parameter `.in_proj_weight`, `[5 * E, E]`, gives the queries' kets, the keys' kets, each with
            real and imaginary parts alternating, and the values.
        num_heads: H, which divides E. Each head learns one entry of `.log_scale`.
        dropout: the probability that a weight is dropped in training.
        bias: whether the projections add the parameters `.in_proj_bias`, `[5 * E]`, and `.out_proj_bias`, `[E]`.
        kdim: the number of features of a key, E by default.
        vdim: that of a value. If either is not E, `.in_proj_weight` is None, and its three parts are `.q_proj_weight`
            `[2 * E, E]`, `.k_proj_weight` `[2 * E, kdim]` and `.v_proj_weight` `[E, vdim]`.
        batch_first: whether inputs are `[B, L, E]` and not `[L, B, E]`.

    Example:
        >>> block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> block.self_attn = OverlapAttention(16, 2, batch_first=True)
        >>> block(torch.randn(4, 10, 16), src_key_padding_mask=torch.arange(10).expand(4, 10) > 6).shape
        torch.Size([4, 10, 16])
    """

    # torch's encoders read this. If it were true, they would run their own attention on these parameters in eval mode.
    _qkv_same_embed_dim = False
    in_proj_weight: Tensor | None
    q_proj_weight: Tensor
    k_proj_weight: Tensor
    v_proj_weight: Tensor

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads = checks.size("embed_dim", embed_dim), checks.size("num_heads", num_heads)
        if not (self.embed_dim and self.num_heads) or self.embed_dim % self.num_heads:
            raise ValueError(f"embed_dim must be a positive multiple of num_heads, got {embed_dim} and {num_heads}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability, from 0 to 1, got {dropout}")
        self.head_dim, self.dropout, self.batch_first = self.embed_dim // self.num_heads, float(dropout), batch_first

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=checks.parameter_dtype(dtype)))

        size = self.embed_dim
        self.kdim = size if kdim is None else checks.size("kdim", kdim)
        self.vdim = size if vdim is None else checks.size("vdim", vdim)
        if self.kdim == self.vdim == size:
            self.in_proj_weight = empty(5 * size, size)
        else:
            self.in_proj_weight = None
            self.q_proj_weight = empty(2 * size, size)
            self.k_proj_weight, self.v_proj_weight = empty(2 * size, self.kdim), empty(size, self.vdim)
        self.in_proj_bias = empty(5 * size) if bias else None
        self.out_proj_weight, self.out_proj_bias = empty(size, size), empty(size) if bias else None
        self.log_scale = empty(self.num_heads)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start the projections as `nn.MultiheadAttention` does, and the logits at a variance of about one."""
        for weight, gain in [*[(x, 1.5) for x in self._input_weights()], (self.out_proj_weight, 1.0)]:
            bound = (gain / max(weight.shape[1], 1)) ** 0.5
            nn.init.uniform_(weight, -bound, bound)
        for parameter in (self.in_proj_bias, self.out_proj_bias, self.log_scale):
            if parameter is not None:
                nn.init.zeros_(parameter)

    def _input_weights(self) -> list[Tensor]:
        """One matrix for queries, keys and values, or one for each."""
        joined = self.in_proj_weight
        return [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight] if joined is None else [joined]

    @property
    def out_proj(self) -> Projection:
        """The last projection's parameters, under the names that torch's encoders read. It cannot be replaced.

        To adapt the projection, parametrise it: `register_parametrization(layer, "out_proj_weight", module)`.
        """
        return Projection(self.out_proj_weight, self.out_proj_bias)

    def _refusal_to_replace(self, name: str) -> str:
        parameter = "out_proj_weight" if name == "out_proj" else "log_scale"
        return f'{super()._refusal_to_replace(name)}(layer, "{parameter}", module)'

    @property
    def scale(self) -> Tensor:
        """What each head multiplies its overlaps by, `[H]`."""
        return self._for_caller(self._scale())

    def _scale(self) -> Tensor:
        return self._once("scale", lambda: self.head_dim * in_precision_of(self.log_scale, self.log_scale).exp())

    @entry
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output and, if they are needed, the weights `[B, L, S]` or each head's, `[B, H, L, S]`.

        As in torch, a mask is true where a token is left out, or is added to the logits. `attn_mask` may also be a
        `CausalBias`. With `is_causal` and no `attn_mask`, query i sees the keys up to i. Beside an `attn_mask`,
        `is_causal` is a hint, which is trusted only where torch trusts it: with no `key_padding_mask` and no weights.
        """
        if isinstance(query, Tensor) and query.is_nested:
            if key_padding_mask is not None or attn_mask is not None:
                raise ValueError("a nested query takes no key_padding_mask or attn_mask; its lengths are the mask")
            return self._nested(query, key, value, need_weights, average_attn_weights, is_causal)
        self._check(query, key, value)
        itself, batched = query is key, query.ndim == 3
        inputs = [query] if itself and key is value else [query, key, value]
        inputs = [x[None] if not batched else x if self.batch_first else x.transpose(0, 1) for x in inputs]
        (batch, length, _), count = inputs[0].shape, inputs[-1].shape[1]
        padding = _mask_or_bias("key_padding_mask", key_padding_mask, [(batch, count) if batched else (count,)], query)
        if _is_causal_bias(attn_mask):
            attn_mask = _from_causal_bias(attn_mask, length, count, query.device)
            is_causal = attn_mask is None
        pairs = _mask_or_bias("attn_mask", attn_mask, [(length, count), (batch * self.num_heads, length, count)], query)
        if attn_mask is not None:
            is_causal = (is_causal and key_padding_mask is None and not need_weights) or _is_causal(attn_mask)
            pairs = (None, None) if is_causal else pairs
        mask, bias = [x if x is None else x.view(batch, 1, count) for x in padding]
        if (counts := counting(mask, bias)) is not None:  # or a NaN would reach the projections
            inputs[1:] = [under_mask(x, counts.squeeze(1)) for x in inputs[1:]]
            if itself and may_hold(~query.detach().sum().isfinite()):  # finite padding still asks, as in torch
                inputs[0] = under_mask(inputs[0], counts.squeeze(1) | inputs[0].isfinite().all(-1))
        pair_mask, pair_bias = [
            x if x is None or x.ndim == 2 else x.unflatten(0, (batch, self.num_heads)) for x in pairs
        ]
        rule = Rule(self._scale(), bias, mask, bool(is_causal))
        heads, weights = self._attend(*self._project(inputs), rule, pair_mask, pair_bias, need_weights)
        joined = heads.transpose(1, 2) if self.batch_first or not batched else heads.permute(2, 0, 1, 3)
        weight = self.out_proj_weight
        output = linear(joined.flatten(2).to(weight.dtype), weight, self.out_proj_bias)
        if weights is not None:
            weights = (weights.mean(1) if average_attn_weights else weights).to(output.dtype)
        return (output, weights) if batched else (output[0], None if weights is None else weights[0])

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        axes, owner = "B, L" if self.batch_first else "L, B", self.log_scale
        for name, x, size in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            shape = f"[{axes}, {size}] or [L, {size}]"
            checks.numbers(name, x, shape, 2, real=True)
            checks.compatible(name, x, "the layer", owner)
            if x.ndim > 3 or x.ndim != query.ndim or x.shape[-1] != size:
                raise ValueError(f"{name} must have the shape {shape}, with the axes of query, got {list(x.shape)}")
        if key.shape[:-1] != value.shape[:-1]:
            raise ValueError(f"value must have the leading axes {list(key.shape[:-1])} of key, got {list(value.shape)}")
        axis = 0 if self.batch_first else 1
        if query.ndim == 3 and query.shape[axis] != key.shape[axis]:
            raise ValueError(
                f"key must have the batch size {query.shape[axis]} of query, got {key.shape[axis]}; check batch_first"
            )

    def _project(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """From `[B, L, E]`, one for all or one each, to the kets and values of the heads, `[B, H, L, D]`."""
        weights, bias, sizes = self._input_weights(), self.in_proj_bias, [2 * self.embed_dim] * 2 + [self.embed_dim]
        weight = weights[0]
        if autocast_dtype(weight.device.type) is None:
            inputs = [x.to(weight.dtype) for x in inputs]
        if len(inputs) == 1:
            found = list(linear(inputs[0], weight, bias).split(sizes, -1))
        else:
            weights = weights if len(weights) == 3 else list(weight.split(sizes))
            biases = [None] * 3 if bias is None else bias.split(sizes)
            found = [linear(*each) for each in zip(inputs, weights, biases, strict=True)]
        *kets, values = [in_precision_of(weight, x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)) for x in found]
        query, key = [_complex(x.unflatten(-1, (self.head_dim, 2))) for x in kets]
        return query, key, values.contiguous()

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rule: Rule,
        pair_mask: Tensor | None,
        pair_bias: Tensor | None,
        need_weights: bool,
    ) -> tuple[Tensor, Tensor | None]:
        drops = self.training and self.dropout > 0
        if not drops and pair_mask is None and pair_bias is None:
            # Weights that are only looked at then cost the backward pass nothing.
            return attend(query, key, value, rule), rule.weights(overlaps_of_kets(query, key)) if need_weights else None
        bias, mask = [x if x is None else x.unsqueeze(-2) for x in (rule.bias, rule.mask)]
        scores = overlaps_of_kets(query, key)
        weights = weights_of(scores, rule.scale, _joined(bias, pair_bias), _joined(mask, pair_mask), rule.causal)
        weights = dropout(weights, self.dropout) if drops else weights
        return weighted_sum(
            weights, under_mask(value, counting(rule.mask, rule.bias))
        ), weights if need_weights else None

    def _nested(
        self, query: Tensor, key: Tensor, value: Tensor, need_weights: bool, average: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """An encoder that was built around torch's own attention hands these over in eval mode."""
        if not (self.batch_first and key is query and value is query):
            raise ValueError("a nested query needs batch_first=True, and must itself be the key and the value")
        lengths, padded = [len(x) for x in query.unbind()], query.to_padded_tensor(0.0)
        ends = torch.tensor(lengths).to(padded.device, non_blocking=True)
        padding = torch.arange(padded.shape[1], device=padded.device) >= ends.unsqueeze(-1)
        output, weights = self.forward(padded, padded, padded, padding, need_weights, None, average, is_causal)
        rows = [x[:length] for x, length in zip(output.unbind(), lengths, strict=True)]
        if query.layout == torch.jagged:  # with the same offsets, so that it can be added to the query
            offsets = query.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(torch.cat(rows), offsets), weights
        return torch.nested.as_nested_tensor(rows), weights

    def extra_repr(self) -> str:
        options = "" if self.in_proj_bias is not None else ", bias=False"
        options += "" if self.kdim == self.vdim == self.embed_dim else f", kdim={self.kdim}, vdim={self.vdim}"
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}{options}, batch_first={self.batch_first}"


def _complex(pairs: Tensor) -> Tensor:
    """A traced graph cannot ask where a view starts."""
    if torch.compiler.is_compiling():
        return torch.complex(*pairs.unbind(-1))
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))
