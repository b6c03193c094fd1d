"""From measured probabilities back to a state."""

import torch
from torch import Tensor

from qlayers.planning.chain.bases import Dense
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.states import DensityMatrix
from qlayers.states.pure import as_complex, unit_kets


@entry
@on_cpu_for_mps
def estimate_state(probabilities: Tensor, vectors: Tensor) -> DensityMatrix:
    """Undo `measure` by linear inversion: find the Hermitian ρ of trace one with ⟨v_g|ρ|v_g⟩ = p_g.

    If no ρ fits exactly, the result has the least squared error. If many fit, it is the one nearest to I / D. Only
    D² − 1 independent projectors or more determine ρ. If no valid state gives these probabilities, the result can have
    a negative eigenvalue, which for a qubit shows as a `purity` above one.

    Args:
        probabilities: real `[..., G]`.
        vectors: complex or real `[G, D]`, of any length; a zero vector is ignored.

    Returns:
        A dense `DensityMatrix` `[..., D, D]`.

    Example:
        >>> pauli = torch.tensor([[1, 1], [1, 1j], [1, 0]])  # the positive eigenvectors of X, Y and Z
        >>> estimate_state(torch.tensor([0.75, 0.5, 0.8]), pauli).to_dense().real
        tensor([[0.8000, 0.2500],
                [0.2500, 0.2000]])
    """
    checks.numbers("probabilities", probabilities, "[..., G]", 1, real=True)
    checks.compatible("vectors", checks.numbers("vectors", vectors, "[G, D]", 2), "probabilities", probabilities)
    if vectors.ndim != 2 or vectors.shape[0] != probabilities.shape[-1]:
        raise ValueError(
            f"vectors must have the shape [{probabilities.shape[-1]}, D], one row for each probability, "
            f"got {list(vectors.shape)}"
        )
    vectors = as_complex(vectors)
    dtype, dim = vectors.dtype, vectors.shape[1]
    kets = unit_kets(vectors.to(torch.complex128))
    mixed = torch.eye(dim, dtype=kets.dtype, device=kets.device) / dim
    present = (kets != 0).any(-1)[:, None, None]
    # p_g - 1/D = tr((ρ - I/D)(v_g v_g† - I/D)) is a real dot product, and the shortest solution has no trace.
    traceless = torch.where(present, kets.unsqueeze(-1) * kets.conj().unsqueeze(-2) - mixed, 0)
    # Projectors that are independent only through the rounding of their vectors count as dependent.
    inverse = torch.linalg.pinv(torch.view_as_real(traceless).flatten(1), atol=100 * torch.finfo(dtype).eps)
    entries = (probabilities.to(inverse.dtype) - 1 / max(dim, 1)) @ inverse.mT
    real, imaginary = entries.unflatten(-1, (dim, dim, 2)).unbind(-1)
    return DensityMatrix(Dense((torch.complex(real, imaginary) + mixed).to(dtype)))
