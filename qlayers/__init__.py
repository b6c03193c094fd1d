"""Fused kernels for quantum-inspired neural networks, as drop-in `torch.nn` layers."""

from qlayers import functional, serving
from qlayers.layers.attention import OverlapAttention
from qlayers.layers.circuits import Circuit, PauliReadout
from qlayers.layers.combining import Mixture, Superposition
from qlayers.layers.dropout import KetDropout
from qlayers.layers.embedding import ComplexEmbedding, ComplexEmbeddingBag, ComplexEmbeddingMixture
from qlayers.layers.entanglement import Entanglement
from qlayers.layers.evolution import Channel, Lindblad, Unitary
from qlayers.layers.freezing import freeze
from qlayers.layers.measurement import POVM, Measurement
from qlayers.layers.order import ComplexOrderEmbedding
from qlayers.layers.recurrent import DensityRNN, HiddenMarkov
from qlayers.runtime.dispatch import active_backend, use_backend
from qlayers.runtime.explain import explain
from qlayers.states import DensityMatrix, EntangledState, ProductState

__version__ = "0.2.0"

__all__ = [
    "POVM",
    "Channel",
    "Circuit",
    "ComplexEmbedding",
    "ComplexEmbeddingBag",
    "ComplexEmbeddingMixture",
    "ComplexOrderEmbedding",
    "DensityMatrix",
    "DensityRNN",
    "EntangledState",
    "Entanglement",
    "HiddenMarkov",
    "KetDropout",
    "Lindblad",
    "Measurement",
    "Mixture",
    "OverlapAttention",
    "PauliReadout",
    "ProductState",
    "Superposition",
    "Unitary",
    "active_backend",
    "explain",
    "freeze",
    "functional",
    "serving",
    "use_backend",
]
