"""Rewrites of real operators that torch cannot translate, that a runtime gets wrong or slow, or that undo a `join`."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from qlayers.export.builder import Builder, aten, example
from qlayers.runtime.tensors import certain


def _parts(build: Builder, pairs: Node, dim: int = 0) -> list[Node] | None:
    pair = build.joined.get(pairs)
    return [pair.real, build.imag(pair)] if pair and dim in (-1, example(pairs).ndim - 1) else None


def _select(build: Builder, pairs: Node, dim: int, index: Any) -> Node | None:
    parts = _parts(build, pairs, dim)
    return parts[index] if parts and isinstance(index, int) else None


def _searchsorted(build: Builder, bounds: Node, values: Node, *, right: bool = False, **others: Any) -> Node | None:
    if example(bounds).ndim != 1 or others or not build.for_onnx:
        return None
    passed = build(aten.ge.Tensor if right else aten.gt.Tensor, build(aten.unsqueeze.default, values, -1), bounds)
    return build(aten.sum.dim_IntList, build.cast(passed, build.meta["val"].dtype), [-1])


def einsum(build: Builder, equation: str, tensors: list[Node], **_: Any) -> Node:
    """Use `matmul` where possible, which onnxruntime runs much faster. ONNX also needs ellipses of equal rank."""
    inputs, _arrow, result = equation.replace(" ", "").partition("->")
    terms, own = inputs.split(","), result.removeprefix("...")
    if len(terms) == len(own) == 2 and result != own and all([re.fullmatch(r"\.\.\.\w\w", x) for x in terms]):
        left, right = terms[0][3:], terms[1][3:]
        inner = left.replace(own[0], "")
        if len({*own, inner}) == 3 and len(inner) == 1 and set(right) == {inner, own[1]}:
            turned = zip(tensors, (left[0] == inner, right[1] == inner), strict=True)
            return build(aten.matmul.default, *[build(aten.transpose.int, x, -2, -1) if t else x for x, t in turned])
    batch = {i: example(x).ndim - len(terms[i]) for i, x in enumerate(tensors) if "..." in terms[i]}
    tensors = list(tensors)
    for i, axes in batch.items():
        for _axis in range(max(batch.values()) - axes):
            tensors[i] = build(aten.unsqueeze.default, tensors[i], terms[i].index("."))
    return build(aten.einsum.default, equation, tensors)


def _extreme(build: Builder, values: Node, dim: Any = (), keepdim: bool = False) -> Node | None:
    return None if dim != () and dim != [] else build(build.target, values, list(range(example(values).ndim)), keepdim)


def _sum(build: Builder, terms: Node, dim: Any = None, keepdim: bool = False, **others: Any) -> Node | None:
    """Turn Σ_l w_l x_l into a matrix product. onnxruntime would store the terms before it summed them."""
    axes = example(terms).ndim
    if not build.for_onnx or terms.target is not aten.mul.Tensor or keepdim or others or dim not in ([-2], [axes - 2]):
        return None
    if not all([isinstance(x, Node) and getattr(example(x), "ndim", 0) == axes for x in terms.args]):
        return None
    weights, rows = terms.args if certain(example(terms.args[0]).shape[-1] == 1) else terms.args[::-1]
    (*_, count, width), shape = example(weights).shape, example(rows).shape
    if not (example(terms).is_floating_point() and certain(width == 1) and certain(count == shape[-2])):
        return None
    if certain(count == 1):
        return build(aten.squeeze.dim, terms, -2)
    return build(aten.squeeze.dim, build(aten.matmul.default, build(aten.transpose.int, weights, -2, -1), rows), -2)


def _view(build: Builder, values: Node, shape: Any) -> Node | None:
    """Use `reshape`, since the rewritten tensor may have other strides."""
    return None if build.target is aten.view.dtype else build(aten.reshape.default, values, shape)


def _true_places(build: Builder, mask: Node) -> list[Node]:
    """The indices at which a mask is true. torch mistranslates a mask that is combined with other indices."""
    places = build(aten.nonzero.default, mask)
    return [build(aten.select.int, places, 1, axis) for axis in range(example(mask).ndim)]


def _index_put(build: Builder, base: Node, indices: Any, values: Node, accumulate: bool = False) -> Node | None:
    """Rewrite accumulating writes, including those that `index_add` decomposes into.

    They would be `ScatterND`, whose threads in onnxruntime add with no lock (microsoft/onnxruntime#23396).
    `scatter_add` becomes `ScatterElements`, which adds in order.
    """
    masks = [x for x in indices if x is not None and example(x).dtype is torch.bool]
    if not accumulate or (masks and not build.for_onnx):  # Inductor cannot size the result of a mask here
        return None
    indices = [column for x in indices for column in (_true_places(build, x) if x in masks else [x])]
    positions = build.positions(base, example(base).ndim)
    targets = build(aten.index.Tensor, positions, indices)
    terms = build.add(build(aten.zeros_like.default, targets, dtype=example(values).dtype), values)
    sums = build(aten.scatter_add.default, build.flat(base), 0, build.flat(targets), build.flat(terms))
    return build(aten.reshape.default, sums, positions.args[1])


def _diagonal(build: Builder, matrices: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node | None:
    """Gather the diagonal. torch's translation multiplies by the identity, so an infinity elsewhere gives NaN."""
    if not build.for_onnx:
        return None
    axes = example(matrices).ndim
    last = [dim1 % axes, dim2 % axes]
    matrices = build(aten.permute.default, matrices, [*[axis for axis in range(axes) if axis not in last], *last])
    picks = build(aten.diagonal.default, build.positions(matrices, 2), offset)
    return build(aten.index_select.default, build(aten.flatten.using_ints, matrices, axes - 2), axes - 2, picks)


_RULES: dict[str, Callable[..., Any]] = {
    "unbind": _parts,
    "select": _select,
    "amax": _extreme,
    "amin": _extreme,
    "sum": _sum,
    "view": _view,
    "index_put": _index_put,
    "_unsafe_index_put": _index_put,
    "diagonal": _diagonal,
    "diagonal_copy": _diagonal,
    "einsum": einsum,
    "searchsorted": _searchsorted,
    "_neg_view": Builder.negate,
}


def fill(build: Builder, name: str, args: Any, kwargs: Any) -> Any:
    """The replacement for a call of this operator, or None if the call can stay."""
    return _RULES[name](build, *args, **kwargs) if name in _RULES else None


def call(build: Builder, operator: Any, args: Any, kwargs: Any) -> Any:
    """Add the call to the graph, or its replacement if it has one."""
    found = fill(build, operator.overloadpacket.__name__, args, kwargs)
    return build(operator, *args, **kwargs) if found is None else found
