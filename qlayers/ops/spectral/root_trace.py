"""tr √A, for the Hermitian part A of each matrix. Eigenvalues that are not positive add nothing."""

from functools import partial

import torch
from torch import Tensor

from qlayers.ops.spectral.common import series, spectral_sum, value_and_slopes


def root_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    noise = values <= floor
    inverse = torch.where(noise, 0, values.rsqrt())
    return torch.where(noise, 0, values), values * inverse, inverse / 2, -(inverse**3) / 4


ROOT_TRACE = spectral_sum("root_trace", "... dim dim", partial(series, root_rule), partial(value_and_slopes, root_rule))
