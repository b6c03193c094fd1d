"""The kinds of state. `DensityMatrix` is the one public name of several forms, each a class in its own file."""

from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.mapped import Mapped
from qlayers.states.picked import Picked
from qlayers.states.pure import EntangledState, ProductState, Pure
from qlayers.states.segmented import Segmented
from qlayers.states.shared import Shared
from qlayers.states.weighted import WeightedKets

State = Pure | DensityMatrix

__all__ = [
    "Dense",
    "DensityMatrix",
    "EntangledState",
    "Mapped",
    "Picked",
    "ProductState",
    "Pure",
    "Segmented",
    "Shared",
    "State",
    "WeightedKets",
]
