"""The kinds of state. `DensityMatrix` is the one public name of several forms, each a class in its own file."""

from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.pooled import Pooled
from qlayers.states.pure import EntangledState, ProductState, Pure
from qlayers.states.weighted import WeightedKets

State = Pure | DensityMatrix

__all__ = ["Dense", "DensityMatrix", "EntangledState", "Pooled", "ProductState", "Pure", "State", "WeightedKets"]
