"""Several heads of attention by overlap, in the place of `nn.MultiheadAttention`."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from qlayers.functional.attending import Rule, attend, overlaps_of_kets
from qlayers.layers.learned import Learned
from qlayers.layers.parameters import Device
from qlayers.ops.formulas import under_mask
from qlayers.ops.linalg.matmul import matmul
from qlayers.ops.sequence.attention import counting, weights_of
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.precision import autocast_dtype
from qlayers.runtime.tensors import may_hold, runs_eagerly
from qlayers.states.batched import in_precision_of


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor


def _mask_or_bias(
    name: str, value: object, shapes: list[tuple[int, ...]], owner: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """One of torch's masks, as where tokens count or as what is added to their logits."""
    if value is None:
        return None, None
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
    """Several heads of `functional.attention`. It takes and returns what `nn.MultiheadAttention` does.

    Each head projects queries and keys to complex kets of D = embed_dim / num_heads entries, and weighs the values by
    softmax(D · exp(log_scale) · |⟨q|k⟩|²). It stores no scores, unless weights are returned or dropped out, or
    `attn_mask` is not causal. A query for which no key counts gets zero weights.

    Args:
        embed_dim: E. The parameter `.in_proj_weight`, `[5 * E, E]`, gives the queries' kets, the keys' kets, each with
            real and imaginary parts alternating, and the values.
        num_heads: H, which divides E. Each head learns one entry of `.log_scale`.
        dropout: the probability that a weight is dropped in training.
        batch_first: whether inputs are `[B, L, E]` and not `[L, B, E]`.

    Example:
        >>> block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        >>> block.self_attn = OverlapAttention(16, 2, batch_first=True)
        >>> block(torch.randn(4, 10, 16), src_key_padding_mask=torch.arange(10).expand(4, 10) > 6).shape
        torch.Size([4, 10, 16])
    """

    # torch's encoders read this. If it were true, they would run their own attention on these parameters in eval mode.
    _qkv_same_embed_dim = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        *,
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
        self.in_proj_weight, self.in_proj_bias = empty(5 * size, size), empty(5 * size)
        self.out_proj_weight, self.out_proj_bias = empty(size, size), empty(size)
        self.log_scale = empty(self.num_heads)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start the projections as `nn.MultiheadAttention` does, and the logits at a variance of about one."""
        for weight, gain in ((self.in_proj_weight, 1.5), (self.out_proj_weight, 1.0)):
            bound = (gain / self.embed_dim) ** 0.5
            nn.init.uniform_(weight, -bound, bound)
        for parameter in (self.in_proj_bias, self.out_proj_bias, self.log_scale):
            nn.init.zeros_(parameter)

    @property
    def out_proj(self) -> Projection:
        """The last projection's parameters, under the names that torch's encoders read."""
        return Projection(self.out_proj_weight, self.out_proj_bias)

    @property
    def scale(self) -> Tensor:
        """What each head multiplies its overlaps by, `[H]`."""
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

        As in torch, a mask is true where a token is left out, or is added to the logits. With `is_causal`, query i sees
        the keys up to i, and `attn_mask` is taken to say the same.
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
        pairs = _mask_or_bias("attn_mask", attn_mask, [(length, count), (batch * self.num_heads, length, count)], query)
        if attn_mask is not None and (is_causal or _is_causal(attn_mask)):
            is_causal, pairs = True, (None, None)
        mask, bias = [x if x is None else x.view(batch, 1, count) for x in padding]
        if (counts := counting(mask, bias)) is not None:  # or a NaN would reach the projections
            inputs[1:] = [under_mask(x, counts.squeeze(1)) for x in inputs[1:]]
            if itself and may_hold(~query.detach().sum().isfinite()):  # finite padding still asks, as in torch
                inputs[0] = under_mask(inputs[0], counts.squeeze(1) | inputs[0].isfinite().all(-1))
        pair_mask, pair_bias = [
            x if x is None or x.ndim == 2 else x.unflatten(0, (batch, self.num_heads)) for x in pairs
        ]
        rule = Rule(self.scale, bias, mask, bool(is_causal))
        heads, weights = self._attend(*self._project(inputs), rule, pair_mask, pair_bias, need_weights)
        joined = heads.transpose(1, 2) if self.batch_first or not batched else heads.permute(2, 0, 1, 3)
        output = linear(joined.flatten(2).to(self.out_proj_weight.dtype), self.out_proj_weight, self.out_proj_bias)
        if weights is not None:
            weights = (weights.mean(1) if average_attn_weights else weights).to(output.dtype)
        return (output, weights) if batched else (output[0], None if weights is None else weights[0])

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        shape = f"[{'B, L' if self.batch_first else 'L, B'}, {self.embed_dim}] or [L, {self.embed_dim}]"
        for name, x in (("query", query), ("key", key), ("value", value)):
            checks.numbers(name, x, shape, 2, real=True)
            checks.compatible(name, x, "the layer", self.in_proj_weight)
            if x.ndim > 3 or x.ndim != query.ndim or x.shape[-1] != self.embed_dim:
                raise ValueError(f"{name} must have the shape {shape}, the same for all three, got {list(x.shape)}")
        if key.shape != value.shape:
            raise ValueError(f"value must have the shape {list(key.shape)} of key, got {list(value.shape)}")
        axis = 0 if self.batch_first else 1
        if query.ndim == 3 and query.shape[axis] != key.shape[axis]:
            raise ValueError(
                f"key must have the batch size {query.shape[axis]} of query, got {key.shape[axis]}; check batch_first"
            )

    def _project(self, inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """From `[B, L, E]`, one for all or one each, to the kets and values of the heads, `[B, H, L, D]`."""
        weight, bias, sizes = self.in_proj_weight, self.in_proj_bias, [2 * self.embed_dim] * 2 + [self.embed_dim]
        if autocast_dtype(weight.device.type) is None:
            inputs = [x.to(weight.dtype) for x in inputs]
        if len(inputs) == 1:
            found = list(linear(inputs[0], weight, bias).split(sizes, -1))
        else:
            found = [linear(*each) for each in zip(inputs, weight.split(sizes), bias.split(sizes), strict=True)]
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
        return matmul(weights, under_mask(value, counting(rule.mask, rule.bias))), weights if need_weights else None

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
        return f"{self.embed_dim}, {self.num_heads}, dropout={self.dropout}, batch_first={self.batch_first}"


def _complex(pairs: Tensor) -> Tensor:
    """A traced graph cannot ask where a view starts."""
    if torch.compiler.is_compiling():
        return torch.complex(*pairs.unbind(-1))
    return torch.view_as_complex(pairs.clone(memory_format=torch.contiguous_format))
