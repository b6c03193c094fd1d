"""The functions of a spectrum that the spectral records offer as `rule`. csrc/eigen/rules.h has the same ones.

    "entropy"    −tr A ln A
    "absolute"   tr |A|
    "power"      tr A^α, for α > 0
    "renyi"      ln(tr A^α) / (1 − α), for α > 0 other than 1; zero where no eigenvalue is positive

Only the last two read `alpha`. Except under "absolute", an eigenvalue that is not positive adds nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

OPTIONS = {"rule": ("entropy", "absolute", "power", "renyi"), "alpha": (0.5, 2.5)}


class Terms(NamedTuple):
    """Of the sum Σ f(λ_i), each `[..., n]`."""

    eigenvalues: Tensor  # with rounding noise set to zero
    values: Tensor
    slopes: Tensor
    curvatures: Tensor


def _entropy(eigenvalues: Tensor, floor: Tensor) -> Terms:
    """The slope of −x ln x is infinite at zero, so it stops growing at the floor."""
    logarithm, noise = torch.maximum(eigenvalues, floor).log(), eigenvalues <= floor
    kept, slopes = torch.where(noise, 0, eigenvalues), torch.where(floor == 0, 0, -1 - logarithm)
    return Terms(kept, torch.where(noise, 0, -kept * logarithm), slopes, torch.where(noise, 0, -1 / kept))


def _absolute(eigenvalues: Tensor, floor: Tensor) -> Terms:
    kept = torch.where(eigenvalues.abs() <= floor, 0, eigenvalues)
    return Terms(kept, kept.abs(), kept.sign(), torch.zeros_like(kept))


def _power(eigenvalues: Tensor, floor: Tensor, alpha: float, unit: Tensor | float = 1.0) -> Terms:
    """(x / unit)^α. A derivative that is infinite at zero is given as zero there."""
    noise = eigenvalues <= floor
    kept = torch.where(noise, 0, eigenvalues)
    values, inverse = (kept / unit) ** alpha, torch.where(noise, 0, 1 / kept)
    slopes = alpha * values * inverse
    curvatures = (alpha - 1) * slopes * inverse
    if alpha == 1:
        slopes = slopes + ((eigenvalues.abs() <= floor) & (floor > 0))
    elif alpha == 2:
        curvatures = torch.where((eigenvalues.abs() <= floor) & (floor > 0), 2 / unit**2, curvatures)
    return Terms(kept, values, slopes, curvatures)


def _renyi(eigenvalues: Tensor, floor: Tensor, alpha: float) -> Terms:
    """Terms whose values sum to the entropy, with the derivatives of tr A^α / ((1 − α) tr A₀^α) for a fixed A₀.

    Powers are taken relative to the largest eigenvalue, so that their sum cannot vanish.
    """
    largest = eigenvalues.amax(-1, True)
    empty = largest <= floor
    largest = torch.where(empty, 1, largest)
    kept, values, slopes, curvatures = _power(eigenvalues, floor, alpha, largest)
    total = torch.where(empty, 1, values.sum(-1, True))
    share = (total.log() + alpha * largest.log()) / ((1 - alpha) * kept.shape[-1])
    return Terms(kept, share.expand_as(kept), slopes / ((1 - alpha) * total), curvatures / ((1 - alpha) * total))


def terms_of(eigenvalues: Tensor, floor: Tensor, rule: str, alpha: float) -> Terms:
    """Eigenvalues `[..., n]` up to the floor `[..., 1]` are rounding noise."""
    if rule in ("power", "renyi"):
        return (_power if rule == "power" else _renyi)(eigenvalues, floor, alpha)
    return (_entropy if rule == "entropy" else _absolute)(eigenvalues, floor)
