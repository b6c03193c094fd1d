"""A builder of FX graphs on real tensors, in which a complex value is a pair of nodes."""

import ctypes
import math
from dataclasses import dataclass
from operator import mul
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from qlayers import _torch

aten = torch.ops.aten


@dataclass(frozen=True)
class Pair:
    """A complex tensor or number, as two parts of the same shape. An `imag` of None stands for zero."""

    real: Any
    imag: Any = None


def example(value: Any) -> Any:
    """Replace each node in a structure by its example value, which is a fake tensor or a symbolic size."""
    return map_arg(value, lambda node: node.meta["val"])


class Builder:
    """Calling it adds a node to the graph. Its arithmetic methods take None for zero, and then add no node."""

    def __init__(self, for_onnx: bool, fake: torch.Tensor | None) -> None:
        self.graph, self.for_onnx, self.fake = Graph(), for_onnx, fake
        # The target and the metadata of the node that is being rewritten.
        self.target: Any = None
        self.meta: dict[str, Any] = {}
        self.joined: dict[Node, Pair] = {}  # the parts behind each result of `join`

    def __call__(self, operator: Any, *args: Any, **kwargs: Any) -> Node:
        with _torch.faking(self.fake):
            result = operator(*example(args), **example(kwargs))
        node = self.graph.call_function(operator, self.exact(operator, args, result), kwargs)
        node.meta = self.meta | {"val": result}
        return node

    def exact(self, operator: Any, args: tuple[Any, ...], result: Any) -> tuple[Any, ...]:
        """Rebuild from integers each float argument of a float64 operator that ONNX would round to float32."""
        if operator is not aten.scalar_tensor.default and torch.Tag.pointwise not in getattr(operator, "tags", ()):
            return args
        if not self.for_onnx or not any([getattr(x, "dtype", None) is torch.float64 for x in (result, *example(args))]):
            return args

        def double(value: float) -> Node:
            fraction, exponent = math.frexp(value)
            digits, two, power = [
                self.cast(self.number(x, torch.int64), torch.float64) for x in (int(fraction * 2**53), 2, exponent - 53)
            ]
            return self.multiply(digits, self(aten.pow.Tensor_Tensor, two, power))

        rounded = [isinstance(x, float) and not math.isnan(x) and ctypes.c_float(x).value != x for x in args]
        return tuple([double(x) if lost else x for x, lost in zip(args, rounded, strict=True)])

    def add(self, first: Any, second: Any) -> Any:
        return first if second is None else second if first is None else self(aten.add.Tensor, first, second)

    def subtract(self, first: Any, second: Any) -> Any:
        if first is None or second is None:
            return self.negate(second) if first is None else first
        return self(aten.sub.Tensor, first, second)

    def negate(self, value: Any) -> Any:
        return self(aten.neg.default, value) if isinstance(value, Node) else None if value is None else -value

    def multiply(self, first: Any, second: Any) -> Any:
        return None if first is None or second is None else self(aten.mul.Tensor, first, second)

    def divide(self, first: Any, second: Any) -> Any:
        return None if first is None else self(aten.div.Tensor, first, second)

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Node) or getattr(example(value), "dtype", dtype) == dtype:
            return value
        return self(aten._to_copy.default, value, dtype=dtype)

    def flat(self, value: Node) -> Node:
        return self(aten.reshape.default, value, [-1])

    def positions(self, value: Node, axes: int) -> Node:
        """The flat index of each entry within the last `axes` axes, as an int64 tensor with the shape of those axes."""
        shape = [*enumerate(example(value).shape)][example(value).ndim - axes :]
        sizes = [size if isinstance(size, int) else self(aten.sym_size.int, value, axis) for axis, size in shape]
        count: Any = math.prod([size for size in sizes if isinstance(size, int)])
        for size in [size for size in sizes if isinstance(size, Node)]:
            count = self(mul, size, count)
        numbers = self(aten.arange.default, count, dtype=torch.int64, device=example(value).device)
        return self(aten.reshape.default, numbers, sizes)

    def number(self, value: Any, dtype: torch.dtype) -> Node:
        return self(aten.scalar_tensor.default, value, dtype=dtype)

    def where(self, condition: Node, first: Any, second: Any) -> Node:
        dtype = example(first if isinstance(first, Node) else second).dtype
        first, second = [x if isinstance(x, Node) else self.number(x, dtype) for x in (first, second)]
        return self(aten.where.self, condition, first, second)

    def pair(self, value: Any, dtype: torch.dtype) -> Pair:
        """Convert any tensor or number to a pair whose parts have this real dtype."""
        if isinstance(value, Pair):
            return Pair(self.cast(value.real, dtype), self.cast(value.imag, dtype))
        return Pair(self.cast(value, dtype)) if isinstance(value, Node) else Pair(value.real, value.imag or None)

    def imag(self, pair: Pair) -> Any:
        """The imaginary part, with explicit zeros in place of None."""
        if pair.imag is not None:
            return pair.imag
        is_tensor = isinstance(example(pair.real), torch.Tensor)
        return self(aten.zeros_like.default, pair.real) if is_tensor else 0.0

    def join(self, pair: Pair) -> Node:
        """Stack the two parts into one real tensor `[..., 2]`."""
        joined = self(aten.stack.default, [pair.real, self.imag(pair)], -1)
        self.joined[joined] = pair
        return joined

    def split(self, pairs: Node) -> Pair:
        return self.joined.get(pairs) or Pair(*[self(aten.select.int, pairs, -1, part) for part in (0, 1)])
