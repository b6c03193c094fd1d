"""Two mixtures that meet through the inner products of their kets, in one fused operation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qlayers.ops import formulas
from qlayers.ops.kets.mixture_weights import MIXTURE_WEIGHTS
from qlayers.ops.overlap.mixture_overlap import MIXTURE_OVERLAP
from qlayers.ops.overlap.mixture_product_diagonal import MIXTURE_PRODUCT_DIAGONAL
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import divide, expand, known
from qlayers.states import pure
from qlayers.states.density import DensityMatrix
from qlayers.states.weighted import WeightedKets

_MOST_MET = 2**20  # entries of all the kets that one state meets; each thread holds a copy of them
_ON_A_GPU = 64 * 64  # inner products of two states; beyond that torch's large tiles pay for its launches


class Mixture(NamedTuple):
    kets: Tensor
    weights: Tensor | None
    mask: Tensor | None

    def shaped(self, batch: Sequence[int]) -> list[Tensor | None]:
        tokens = (*batch, self.kets.shape[-2])
        if self.kets.ndim == len(tokens) + 1 and all(
            [known(x == y) for x, y in zip(self.kets.shape, batch, strict=False)]
        ):
            return list(self)
        own = [None if x is None else x.reshape(tokens) for x in self[1:]]
        return [self.kets.reshape(*tokens, self.kets.shape[-1]), *own]

    def expanded(self, batch: Sequence[int]) -> list[Tensor | None]:
        tokens = (*batch, self.kets.shape[-2])
        if self.kets.shape[:-1] == tokens:
            return list(self)
        return [expand(self.kets, batch, 2), *[None if x is None else x.expand(tokens) for x in self[1:]]]


def is_plain(rho: DensityMatrix) -> bool:
    return isinstance(rho, WeightedKets) and isinstance(rho.kets, Tensor)


def is_real(rho: DensityMatrix) -> bool:
    return is_plain(rho) and not rho._held.is_complex()


def is_scaled(rho: DensityMatrix) -> bool:
    return is_plain(rho) and rho._is_true


def mixture_of(rho: DensityMatrix, scaled: bool, real: bool) -> Mixture:
    """Under the weighting "trace" if `scaled`, and else under "length"."""
    if not (isinstance(rho, WeightedKets) and isinstance(rho.kets, Tensor)) or rho._is_true != scaled:
        rows, given = rho._rows()
        return Mixture(pure.written_out(rows), given, None)
    kets, weights = pure.real_or_complex(rho.kets) if real else pure.as_complex(rho.kets), rho._weights()
    if rho.weighting == "norm":
        weights = run_in_any_precision(MIXTURE_WEIGHTS, pure.token_sizes(kets, rho.mask, "norm"), None, "norm")
    return Mixture(kets, weights, rho.mask)


def real_rows(rho: DensityMatrix) -> tuple[Tensor, Tensor]:
    """`_rows` of real kets, left real."""
    kets, weights, mask = mixture_of(rho, rho._is_true, True)
    if not rho._is_true:
        return formulas.weighted_rows(kets, weights, mask, "length")
    norms = pure.token_sizes(kets, mask, "norm")
    rows = divide(formulas.under_mask(kets, mask), norms.unsqueeze(-1))
    return rows, run_in_any_precision(MIXTURE_WEIGHTS, norms.detach(), weights, "trace")


def _alike(a: DensityMatrix, b: DensityMatrix) -> tuple[Mixture, Mixture, str]:
    scaled = is_scaled(a) and is_scaled(b)
    real = is_real(a) and is_real(b) and a._is_true == b._is_true
    first = mixture_of(a, scaled, real)
    return first, first if b is a else mixture_of(b, scaled, real), "trace" if scaled else "length"


def is_bare(rho: DensityMatrix) -> bool:
    """Whether it is rows with no weights, so positive and of no particular trace."""
    return isinstance(rho, WeightedKets) and rho.weights is None and not rho._is_true


def suits(device: torch.device, ours: int, theirs: int) -> bool:
    return device.type == "cpu" or not known(ours * theirs > _ON_A_GPU)


def shared_axes(ours: Sequence[int], theirs: Sequence[int], entries: int) -> int | None:
    """How many leading axes two batches share, if the first has ones after them and meets few enough kets."""
    count = max(len(ours), len(theirs))
    ours, theirs = [1] * (count - len(ours)) + list(ours), [1] * (count - len(theirs)) + list(theirs)
    while count and known(ours[count - 1] == 1):
        count -= 1
    fan = math.prod(theirs[count:])
    same = all([known(ours[axis] == theirs[axis]) for axis in range(count)])
    return count if same and (known(fan == 1) or known(fan * entries <= _MOST_MET)) else None


def overlaps(a: DensityMatrix, b: DensityMatrix, batch: tuple[int, ...], axes: int) -> Tensor:
    """tr(ρσ) over a batch of which so many leading axes are shared. The others belong to b alone."""
    first, second, weighting = _alike(a, b)
    operands = *first.shaped(batch[:axes]), *second.shaped((*batch[:axes], math.prod(batch[axes:])))
    found = run_in_any_precision(MIXTURE_OVERLAP, *operands, weighting)
    return found if len(batch) == axes + 1 else found.view(batch)


def diagonal(a: DensityMatrix, b: DensityMatrix, batch: tuple[int, ...]) -> Tensor:
    first, second, weighting = _alike(a, b)
    return run_in_any_precision(MIXTURE_PRODUCT_DIAGONAL, *first.expanded(batch), *second.expanded(batch), weighting)
