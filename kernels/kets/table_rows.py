"""Tokens given as amplitudes and phases, which may be rows of tables."""

from typing import NamedTuple

from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.numerics import LENGTH_FLOOR


class Table(NamedTuple):
    """Which rows the tokens are, the id that stands for padding, and the length to which tiny rows are lifted."""

    ids: Tensor | None = None
    rows: int = 0
    padding: int = -1
    floor: float = 0.0


NO_TABLE = Table()


def table_of(call: Call) -> Table:
    return Table(call.ids, call.rows, call.padding, LENGTH_FLOOR.value if call.shortest else 0.0)
