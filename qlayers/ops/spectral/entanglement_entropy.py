"""The entropy of X X† / ‖X‖² for any matrix X, and zero at zero."""

import torch
from torch import Tensor

from qlayers.ops.formulas import direction_and_norm
from qlayers.ops.spectral.common import series, spectral_sum, value_and_slopes
from qlayers.ops.spectral.entropy import entropy_rule
from qlayers.runtime.tensors import known


def _unit_factor(x: Tensor) -> tuple[Tensor, Tensor]:
    """x / ‖x‖ in complex128, transposed if it is tall, and ‖x‖, which is infinite where x counts as zero."""
    wide = (x.mT if known(x.shape[-2] > x.shape[-1]) else x).to(torch.complex128)
    direction, norm = direction_and_norm(wide.flatten(-2))
    zero = norm[..., None, None] < torch.finfo(x.dtype).tiny
    return torch.where(zero, 0, direction.reshape(wide.shape)), torch.where(zero, torch.inf, norm[..., None, None])


def entanglement(matrices: Tensor) -> Tensor:
    wide = _unit_factor(matrices)[0]
    total = series(entropy_rule, wide @ wide.mH)
    return total - total.detach().clamp_max(0)


def _solve(matrices: Tensor, train: bool) -> tuple[Tensor, Tensor | None]:
    wide, norm = _unit_factor(matrices)
    value, slopes = value_and_slopes(entropy_rule, wide @ wide.mH, train)
    if slopes is None:
        return value.clamp_min(0), None
    # The second term is the share of the division by the norm.
    found = (slopes @ wide + (1 - value[..., None, None]) * wide) * (2 / norm)
    return value.clamp_min(0), found if found.shape == matrices.shape else found.mT


ENTANGLEMENT_ENTROPY = spectral_sum("entanglement_entropy", "... rows columns", entanglement, _solve)
