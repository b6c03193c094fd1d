"""The kets of a frozen table. A state that picks them says so, and a frozen measurement looks their outcomes up."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qlayers import _torch
from qlayers.functional import sets
from qlayers.states import DensityMatrix, WeightedKets, pure
from qlayers.states.batched import keep
from qlayers.states.picking import take


class Table(NamedTuple):
    kets: Tensor  # [V, D]
    norms: Tensor  # [V]
    states: DensityMatrix  # [V, D, D]


# For kets that were looked up in a table: that table, the ids, and the kets' version then.
_origins = WeakTensorKeyDictionary()


def table_of(kets: Tensor) -> Table:
    states = WeightedKets(kets.unsqueeze(-2))
    states._is_table = True
    return Table(kets, pure.token_sizes(kets, None, "norm"), states)


def look_up(table: Table, ids: Tensor) -> Tensor:
    with torch.inference_mode(False):  # so that a change in place is counted
        kets = take(table.kets, ids)
        _origins[kets] = table, ids.clone(), _torch.version(kets)
    return kets


def rows_behind(kets: Tensor) -> tuple[Table, Tensor] | None:
    if torch.compiler.is_dynamo_compiling() or kets.requires_grad or not _origins.data or kets not in _origins:
        return None
    table, ids, version = _origins[kets]
    return (table, ids) if version is not None and version == _torch.version(kets) else None


def mix_rows(
    table: Table,
    ids: Tensor,
    tokens: tuple[int, ...],
    weights: Tensor | None,
    mask: Tensor | None,
    weighting: str,
    window: int | tuple[int, ...] | None,
    offsets: Tensor | None,
) -> DensityMatrix:
    picks = torch.where(mask, ids, -1) if mask is not None else keep(ids if ids.shape == tokens else ids.expand(tokens))
    return sets.pooled(table.states, table.norms, picks, weights, weighting, window, offsets)
