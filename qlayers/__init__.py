"""Fused kernels for quantum-inspired neural networks, as drop-in `torch.nn` layers."""

from qlayers import functional
from qlayers.backends import active_backend, use_backend
from qlayers.layers.combining import Mixture, Superposition
from qlayers.layers.embedding import ComplexEmbedding, ComplexEmbeddingBag
from qlayers.layers.entanglement import Entanglement
from qlayers.layers.measurement import Measurement
from qlayers.states import DensityMatrix, EntangledState, ProductState

__version__ = "0.1.0"

__all__ = [
    "ComplexEmbedding",
    "ComplexEmbeddingBag",
    "DensityMatrix",
    "EntangledState",
    "Entanglement",
    "Measurement",
    "Mixture",
    "ProductState",
    "Superposition",
    "active_backend",
    "functional",
    "use_backend",
]
