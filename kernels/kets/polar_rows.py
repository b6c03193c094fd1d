"""Tokens given as amplitudes and phases, which may be rows of tables."""

from typing import NamedTuple

from torch import Tensor


class Table(NamedTuple):
    """Which rows the tokens are, and the length to which short rows are lifted."""

    ids: Tensor | None = None
    rows: int = 0
    shortest: float = 0.0


NO_TABLE = Table()
