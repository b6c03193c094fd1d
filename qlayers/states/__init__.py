"""The states that users hold. A `DensityMatrix` is a handle on a chain of links, which the planner reads."""

from qlayers.states import registration as registration
from qlayers.states.density_matrix import DensityMatrix
from qlayers.states.pure import EntangledState, ProductState, Pure

State = Pure | DensityMatrix

__all__ = ["DensityMatrix", "EntangledState", "ProductState", "Pure", "State"]
