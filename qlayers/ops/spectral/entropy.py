"""−tr A ln A, for the Hermitian part A of each matrix."""

from functools import partial

import torch
from torch import Tensor

from qlayers.ops.spectral.common import series, spectral_sum, value_and_slopes


def entropy_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """−x ln x. Its slope is infinite at zero, so it stops growing at the floor."""
    logarithm = torch.maximum(values, floor).log()
    noise = values <= floor
    slope = torch.where(floor == 0, 0, -1 - logarithm)
    value, curvature = torch.where(noise, 0, -values * logarithm), torch.where(noise, 0, -1 / values)
    return torch.where(noise, 0, values), value, slope, curvature


ENTROPY = spectral_sum("entropy", "... dim dim", partial(series, entropy_rule), partial(value_and_slopes, entropy_rule))
