"""The sizes of a plan. They are symbols, so one plan serves every batch size and length of about the same magnitude.

A size of zero or one is always a plain int, which is how a plan knows what broadcasts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch


def at_least_one(size: Any) -> Any:
    """Of an int or a traced size, which torch.jit.trace gives as a tensor."""
    return size.clamp_min(1) if isinstance(size, torch.Tensor) else torch.sym_max(size, 1)


def _smaller(size: Any, limit: int) -> Any:
    return size.clamp_max(limit) if isinstance(size, torch.Tensor) else torch.sym_min(size, limit)


_DERIVATIONS = {"add": operator.add, "floordiv": operator.floordiv, "min": _smaller}


def bucket(size: int) -> int:
    """The size from which all of its neighbours are planned: the next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    return -(-size // step) * step


class Size:
    """A whole number times a product of symbols. Two sizes are equal if they are so for all values of the symbols."""

    __slots__ = ("factor", "symbols", "table")

    def __init__(self, table: Symbols, factor: int, symbols: tuple[int, ...]) -> None:
        self.table, self.factor, self.symbols = table, factor, symbols

    def __eq__(self, other: object) -> bool:
        return type(other) is Size and self.factor == other.factor and self.symbols == other.symbols

    def __hash__(self) -> int:
        return hash((self.factor, self.symbols))

    def __mul__(self, other: Any) -> Any:
        if type(other) is Size:
            return Size(self.table, self.factor * other.factor, tuple(sorted(self.symbols + other.symbols)))
        return Size(self.table, self.factor * other, self.symbols) if other else 0

    __rmul__ = __mul__

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else self.table.derive("add", self, other)

    __radd__ = __add__

    def __floordiv__(self, other: Any) -> Any:
        if type(other) is int and self.factor % other == 0:
            return Size(self.table, self.factor // other, self.symbols)
        return self.table.derive("floordiv", self, other)

    def __rfloordiv__(self, other: int) -> Any:
        return self.table.derive("floordiv", other, self) if other else 0

    def __repr__(self) -> str:
        return f"about {estimate(self)}"


def value_of(size: Any, values: Sequence[Any]) -> Any:
    """The size, given the value of each symbol."""
    return math.prod(map(values.__getitem__, size.symbols), start=size.factor) if type(size) is Size else size


def estimate(size: Any) -> int:
    """The size from which the plan is made. It may steer choices between right plans, and nothing else."""
    return value_of(size, size.table.estimates) if type(size) is Size else size


def at_most(size: Any, limit: int) -> Any:
    return size.table.derive("min", size, limit) if type(size) is Size else min(size, limit)


def sharpen(size: Any) -> None:
    """Plan from the true value of a size that seldom changes, such as a dimension. Other values get other plans."""
    if type(size) is Size:
        size.table.sharpen(size)


def fixed(size: Any) -> int:
    """A size as an int, for a plan whose stages depend on it. A traced graph is then specialised to this value."""
    if type(size) is Size:
        size.table.sharpen(size)
        size.table.fixed.append(size)
    return estimate(size)


class Symbols:
    """The symbols of one plan: first those of its inputs' axes, then the sums and quotients that it derives."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._true = list(sizes)
        self.estimates = [bucket(size) for size in sizes]
        self.derived: list[tuple[str, Any, Any]] = []
        self.sharpened: dict[int, int] = {}  # the plan is used only where these inputs have these values
        self.fixed: list[Size] = []

    def axis(self, position: int) -> Any:
        return Size(self, 1, (position,)) if self._true[position] > 1 else self._true[position]

    def derive(self, name: str, first: Any, second: Any) -> Size:
        if (name, first, second) not in self.derived:
            self.derived.append((name, first, second))
            self.estimates = self.values(self.estimates[: len(self._true)])
        return Size(self, 1, (len(self._true) + self.derived.index((name, first, second)),))

    def sharpen(self, size: Any) -> None:
        for symbol in size.symbols if type(size) is Size else ():
            if symbol >= len(self._true):
                for part in self.derived[symbol - len(self._true)][1:]:
                    self.sharpen(part)
            elif symbol not in self.sharpened:
                self.sharpened[symbol] = self.estimates[symbol] = self._true[symbol]
                self.estimates = self.values(self.estimates[: len(self._true)])

    def values(self, sizes: Sequence[Any]) -> list[Any]:
        """The value of every symbol, given the sizes of the inputs' axes. Those may be ints or a tracer's sizes."""
        values = list(sizes)
        for name, first, second in self.derived:
            values.append(_DERIVATIONS[name](value_of(first, values), value_of(second, values)))
        return values
