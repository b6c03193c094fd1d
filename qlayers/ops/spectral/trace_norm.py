"""tr |A|, for the Hermitian part A of each matrix."""

from functools import partial

import torch
from torch import Tensor

from qlayers.ops.spectral.common import series, spectral_sum, value_and_slopes


def magnitude_rule(values: Tensor, floor: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values = torch.where(values.abs() <= floor, 0, values)
    return values, values.abs(), values.sign(), torch.zeros_like(values)


TRACE_NORM = spectral_sum(
    "trace_norm", "... dim dim", partial(series, magnitude_rule), partial(value_and_slopes, magnitude_rule)
)
