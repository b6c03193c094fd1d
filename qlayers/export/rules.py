"""Rules that express torch's complex operators on real and imaginary parts.

A rule takes the builder, the real dtype of the result, the operator and its arguments. It returns the replacement, or
NotImplemented if it does not cover the call.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from qlayers import _torch
from qlayers.export import gaps
from qlayers.export.builder import Builder, Pair, aten, example

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
# The arguments that hold values, as opposed to sizes, indices and masks.
_VALUES = {"self", "other", "tensors", "values", "src", "source", "value", "fill_value", "s", "a", "weight"}


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


@rule(
    "alias detach clone contiguous copy lift_fresh_copy resolve_conj resolve_neg view _unsafe_view reshape view_as "
    "flatten unflatten squeeze unsqueeze expand expand_as broadcast_to broadcast_in_dim permute transpose t mT repeat "
    "tile flip roll select slice narrow split split_with_sizes chunk unbind unfold diagonal diagonal_copy tril triu "
    "cat concat stack pad constant_pad_nd index index_select gather embedding repeat_interleave where masked_fill "
    "fill index_put _unsafe_index_put scatter scatter_add select_scatter slice_scatter full full_like new_full "
    "scalar_tensor diag_embed add sub neg sum mean cumsum"
)
def _linear(build: Builder, dtype: torch.dtype, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Apply a linear operator to each part separately."""
    if operator is aten.view.dtype or "reduce" in kwargs:
        return NotImplemented
    if isinstance(kwargs.get("alpha"), complex):
        args = args[0], _product(build, dtype, aten.mul.Tensor, args[1], kwargs.pop("alpha"))
    names = _torch.argument_names(operator)
    if operator in (aten.view.default, aten._unsafe_view.default):  # the parts may have other strides
        operator = aten.reshape.default
    pairs: list[Pair] = []

    def paired(name: str, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return value.to_real()
        if name not in _VALUES or value is None:
            return value
        if isinstance(value, (list, tuple)):
            return [paired(name, x) for x in value]
        pairs.append(build.pair(value, dtype))
        return pairs[-1]

    call = [paired(*x) for x in zip(names, args, strict=False)], {x: paired(x, kwargs[x]) for x in kwargs}

    def on(part: Callable[[Pair], Any]) -> Node:
        args, kwargs = torch.fx.node.map_aggregate(call, lambda x: part(x) if isinstance(x, Pair) else x)
        return gaps.call(build, operator, args, kwargs)

    return Pair(on(lambda x: x.real), on(build.imag) if any([x.imag is not None for x in pairs]) else None)


@rule("zeros ones empty eye zeros_like ones_like empty_like new_zeros new_ones new_empty empty_strided sym_size")
def _like_the_real_part(build: Builder, dtype: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    kwargs |= {"dtype": dtype} if "dtype" in kwargs else {}
    return Pair(build(operator, *[x.real if isinstance(x, Pair) else x for x in args], **kwargs))


@rule("_to_copy convert_element_type type_as")
def _cast(build: Builder, dtype: torch.dtype, operator: Any, z: Any, /, *_: Any, **__: Any) -> Any:
    return _compare(build, dtype, aten.ne.Scalar, z, 0.0) if dtype is torch.bool else build.pair(z, dtype)


def _expanded(build: Builder, call: Callable[..., Node], pairs: list[Pair]) -> Pair:
    """Expand a function that is linear in each argument into a sum over their real and imaginary parts."""
    total: list[Any] = [None, None]
    for choice in range(2 ** len(pairs)):
        factors = [pair.imag if choice >> place & 1 else pair.real for place, pair in enumerate(pairs)]
        if all([x is not None for x in factors]):
            power = choice.bit_count()  # the power of i in this term
            total[power % 2] = (build.subtract if power & 2 else build.add)(total[power % 2], call(*factors))
    return Pair(*total)


@rule("mul mm bmm matmul mv dot outer conv1d conv2d conv3d convolution linear")
def _product(build: Builder, dtype: torch.dtype, operator: Any, first: Any, second: Any, *rest: Any) -> Pair:
    bias, rest = (rest[0], (None, *rest[1:])) if rest else (None, ())
    pairs = [build.pair(first, dtype), build.pair(second, dtype)]
    found = _expanded(build, lambda *factors: build(operator, *factors, *rest), pairs)
    if bias is None:
        return found
    if operator is not aten.linear.default:
        bias = _linear(build, dtype, aten.reshape.default, bias, [-1, *[1] * (example(found.real).ndim - 2)])
    return _linear(build, dtype, aten.add.Tensor, found, bias)


@rule("addmm baddbmm")
def _sum_and_product(build: Builder, dtype: Any, operator: Any, base: Any, *factors: Any, **scales: Any) -> Pair:
    product = _product(build, dtype, aten.matmul.default, *factors)
    base = _product(build, dtype, aten.mul.Tensor, base, scales.get("beta", 1))
    return _linear(build, dtype, aten.add.Tensor, base, product, alpha=scales.get("alpha", 1))


@rule("einsum")
def _einsum(build: Builder, dtype: torch.dtype, operator: Any, equation: str, tensors: Any, **_: Any) -> Pair:
    return _expanded(build, lambda *xs: gaps.einsum(build, equation, list(xs)), [build.pair(x, dtype) for x in tensors])


@rule("_conj conj conj_physical _conj_physical")
def _conjugate(build: Builder, dtype: Any, operator: Any, z: Pair) -> Pair:
    return Pair(z.real, build.negate(z.imag))


@rule("mH")
def _adjoint(build: Builder, dtype: torch.dtype, operator: Any, z: Pair) -> Pair:
    return _linear(build, dtype, aten.transpose.int, _conjugate(build, dtype, None, z), -2, -1)


@rule("view_as_real view_as_real_copy")
def _joined(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    return build.join(z)


@rule("view_as_complex view_as_complex_copy")
def _split(build: Builder, dtype: Any, operator: Any, pairs: Node) -> Pair:
    return build.split(pairs)


@rule("real")
def _real(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    return z.real


@rule("imag")
def _imag(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    return build.imag(z)


@rule("complex")
def _complex(build: Builder, dtype: torch.dtype, operator: Any, real: Node, imag: Node) -> Pair:
    if imag.target is aten.zeros_like.default and imag.args[0] is real:  # this halves the cost of real kets
        return Pair(real)
    if str(example(real).shape) == str(example(imag).shape):  # unlike ==, this puts no guard on a size
        return Pair(real, imag)
    zero = functools.partial(build, aten.zeros_like.default)
    return Pair(build.add(real, zero(imag)), build.add(imag, zero(real)))


@rule("polar")
def _polar(build: Builder, dtype: Any, operator: Any, length: Any, angle: Node) -> Pair:
    return Pair(*[build.multiply(build(wave, angle), length) for wave in (aten.cos.default, aten.sin.default)])


@rule("abs")
def _modulus(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    """Compute |z| without a square that could overflow or underflow."""
    if z.imag is None:
        return build(aten.abs.default, z.real)
    sizes = [build(aten.abs.default, x) for x in (z.real, z.imag)]
    large, small = build(aten.maximum.default, *sizes), build(aten.minimum.default, *sizes)
    ratio = build.where(build(aten.eq.Tensor, large, small), 1.0, build.divide(small, large))
    return build.multiply(large, build(aten.sqrt.default, build.add(build.multiply(ratio, ratio), 1.0)))


@rule("linalg_vector_norm")
def _norm(build: Builder, dtype: Any, operator: Any, z: Pair, /, *args: Any, **kwargs: Any) -> Node:
    return build(operator, _modulus(build, None, None, build.pair(z, dtype)), *args, **kwargs | {"dtype": None})


@rule("angle")
def _angle(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    half_turn = build.where(build(aten.lt.Scalar, z.real, 0.0), build.number(torch.pi, dtype), 0.0)
    if z.imag is None:
        return half_turn
    return build.where(build(aten.eq.Scalar, z.imag, 0.0), half_turn, build(aten.atan2.default, z.imag, z.real))


@rule("sgn")
def _direction(build: Builder, dtype: Any, operator: Any, z: Pair) -> Pair:
    size = _modulus(build, dtype, None, z)
    size = build.where(build(aten.eq.Scalar, size, 0.0), 1.0, size)
    return Pair(build.divide(z.real, size), build.divide(z.imag, size))


@rule("reciprocal")
def _reciprocal(build: Builder, dtype: Any, operator: Any, z: Pair) -> Pair:
    if z.imag is None:
        return Pair(build(aten.reciprocal.default, z.real))
    size = _modulus(build, dtype, None, z)
    return Pair(*[build.divide(build.divide(x, size), size) for x in (z.real, build.negate(z.imag))])


@rule("div true_divide")
def _divide(build: Builder, dtype: torch.dtype, operator: Any, first: Any, second: Any) -> Pair:
    top, bottom = build.pair(first, dtype), build.pair(second, dtype)
    if bottom.imag is None:
        return Pair(build.divide(top.real, bottom.real), build.divide(top.imag, bottom.real))
    inverse = 1 / second if isinstance(second, complex) else _reciprocal(build, dtype, None, bottom)
    return _product(build, dtype, aten.mul.Tensor, top, inverse)


@rule("exp")
def _exp(build: Builder, dtype: Any, operator: Any, z: Pair) -> Pair:
    length = build(aten.exp.default, z.real)
    return Pair(length) if z.imag is None else _polar(build, dtype, None, length, z.imag)


@rule("log")
def _log(build: Builder, dtype: Any, operator: Any, z: Pair) -> Pair:
    return Pair(build(aten.log.default, _modulus(build, dtype, None, z)), _angle(build, dtype, None, z))


@rule("pow sqrt")
def _power(build: Builder, dtype: Any, operator: Any, z: Pair, exponent: Any = 0.5) -> Any:
    if not isinstance(exponent, (int, float)):
        return NotImplemented
    if exponent == 2:
        return _product(build, dtype, aten.mul.Tensor, z, z)
    length = build(aten.pow.Tensor_Scalar, _modulus(build, dtype, None, z), float(exponent))
    return _polar(build, dtype, None, length, build.multiply(_angle(build, dtype, None, z), float(exponent)))


@rule("eq ne")
def _compare(build: Builder, dtype: Any, operator: Any, first: Any, second: Any) -> Node:
    own = example((first if isinstance(first, Pair) else second).real).dtype
    ours, theirs = build.pair(first, own), build.pair(second, own)
    join = aten.logical_and.default if operator.overloadpacket is aten.eq else aten.logical_or.default
    return build(join, build(operator, ours.real, theirs.real), build(operator, build.imag(ours), build.imag(theirs)))


@rule("isfinite isnan isinf")
def _classify(build: Builder, dtype: Any, operator: Any, z: Pair) -> Node:
    join = aten.logical_and.default if operator is aten.isfinite.default else aten.logical_or.default
    return build(join, build(operator, z.real), build(operator, build.imag(z)))


@rule("_assert_tensor_metadata")
def _nothing(*_: Any, **__: Any) -> None:
    """Drop the assertion, since the complex tensor that it describes no longer exists."""
