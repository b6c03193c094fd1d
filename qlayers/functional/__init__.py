"""The functions behind the layers. Each takes any number of leading batch axes; vectors are rows."""

from qlayers.functional.attending import attention
from qlayers.functional.circuits import circuit, pauli_expectations
from qlayers.functional.comparing import overlap, product, purity
from qlayers.functional.composite import entangle, tensor_product
from qlayers.functional.correlations import mutual_information, negativity
from qlayers.functional.distances import bures_distance, fidelity, trace_distance
from qlayers.functional.eigenbasis import cross_entropy, eigenvalues, relative_entropy
from qlayers.functional.entropies import entanglement_entropy, entropy
from qlayers.functional.evolution import apply_channel, evolve
from qlayers.functional.interference import interfere
from qlayers.functional.kets import polar, superpose, unit
from qlayers.functional.lindblad import lindblad_step
from qlayers.functional.masking import masked_max, masked_softmax
from qlayers.functional.measuring import expectation, measure
from qlayers.functional.mixing import mix
from qlayers.functional.recurrence import observe, recur
from qlayers.functional.stacking import cat, stack
from qlayers.functional.subsystems import condition, partial_trace
from qlayers.functional.tomography import estimate_state

__all__ = [
    "apply_channel",
    "attention",
    "bures_distance",
    "cat",
    "circuit",
    "condition",
    "cross_entropy",
    "eigenvalues",
    "entangle",
    "entanglement_entropy",
    "entropy",
    "estimate_state",
    "evolve",
    "expectation",
    "fidelity",
    "interfere",
    "lindblad_step",
    "masked_max",
    "masked_softmax",
    "measure",
    "mix",
    "mutual_information",
    "negativity",
    "observe",
    "overlap",
    "partial_trace",
    "pauli_expectations",
    "polar",
    "product",
    "purity",
    "recur",
    "relative_entropy",
    "stack",
    "superpose",
    "tensor_product",
    "trace_distance",
    "unit",
]
