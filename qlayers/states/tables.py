"""The kets of a frozen table. A state that picks them says so, and a frozen measurement looks their outcomes up."""

from weakref import getweakrefcount

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from qlayers import _torch
from qlayers.ops.kets.norms import NORMS
from qlayers.planning.chain.bases import Table
from qlayers.runtime.programs import run_in_any_precision
from qlayers.states.density_matrix import DensityMatrix

# For kets that were looked up in a table: that table, the ids, and the kets' version then.
_origins = WeakTensorKeyDictionary()


def table_of(kets: Tensor) -> DensityMatrix:
    """The states `[V]` of kets `[V, D]` that nothing will change."""
    return DensityMatrix(Table(kets, run_in_any_precision(NORMS, kets, None)))


def look_up(table: DensityMatrix, ids: Tensor) -> Tensor:
    with torch.inference_mode(False):  # so that a change in place is counted
        kets = table.tensors[0][ids]
        _origins[kets] = table, ids.clone(), _torch.version(kets)
    return kets


def forget_look_ups(table: DensityMatrix) -> None:
    """For a table that is overwritten: the kets that it gave are its rows no longer."""
    for kets in [kets for kets, origin in _origins.items() if origin[0] is table]:
        del _origins[kets]


def rows_behind(kets: Tensor) -> tuple[DensityMatrix, Tensor] | None:
    """The table and the ids that gave these kets, if a table did and they are unchanged."""
    # Most kets have no weak reference, and counting those is far quicker than asking the dictionary.
    if torch.compiler.is_dynamo_compiling() or not getweakrefcount(kets) or kets.requires_grad or kets not in _origins:
        return None
    table, ids, version = _origins[kets]
    return (table, ids) if version is not None and version == _torch.version(kets) else None
