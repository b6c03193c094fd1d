"""Measure products of many small kets with products of as many vectors: Π_s |⟨unit(v_gs)|unit(x_s)⟩|².

With `scaled`, each site has a further factor of `dim`, and with `log` the result is the logarithm. The amplitudes are
taken in double precision before anything is normalised. Products of float32 are exact there, so an orthogonal site
gives exactly zero, and no other site does by chance. A result of zero or −∞ sends no gradient.
"""

import math

import torch
from torch import Tensor

from qlayers.ops import operands
from qlayers.runtime.mps import on_cpu_for_mps
from qlayers.runtime.record import DOUBLE, Buffer, Operand, Operation, Work, register
from qlayers.runtime.tensors import contract, parts


def _sites(kets: Tensor) -> tuple[Tensor, Tensor]:
    """The parts `[..., dim, 1 or 2]` in double precision, and the squared norms, which are one for zero sites."""
    entries = parts(kets) if kets.is_complex() else kets.unsqueeze(-1)
    tiny = torch.finfo(entries.dtype).tiny
    if kets.dtype in DOUBLE:  # there is no wider dtype, but powers of two scale exactly
        peak = entries.detach().abs().amax((-2, -1), True)
        entries = entries / torch.where(peak < tiny, torch.inf, peak.log2().floor().exp2())
    else:
        entries = entries.double()
    squares = entries.square().sum((-2, -1))
    zero = squares.sqrt() < tiny
    return torch.where(zero[..., None, None], 0, entries), torch.where(zero, 1, squares)


@on_cpu_for_mps
def measure_sites(kets: Tensor, vectors: Tensor, log: bool, scaled: bool) -> Tensor:
    if kets.shape[-1] == 0:  # such kets count as zero
        kets, vectors = [torch.nn.functional.pad(x, (0, 1)) for x in (kets, vectors)]
    (x, ket_squares), (v, vector_squares) = _sites(kets), _sites(vectors)

    def dot(ket_part: int, vector_part: int) -> Tensor:
        return contract("...sd,gsd->...gs", x[..., ket_part], v[..., vector_part])

    squares = (
        dot(0, 0).square()
        if not kets.is_complex()
        else (dot(0, 0) + dot(1, 1)).square() + (dot(1, 0) - dot(0, 1)).square()
    )
    chances = squares / (ket_squares.unsqueeze(-2) * vector_squares)
    zero = chances == 0
    total, zeros = torch.where(zero, 1, chances).log().sum(-1), zero.sum(-1)
    total = total + kets.shape[-2] * math.log(kets.shape[-1]) if scaled else total - total.detach().clamp_min(0)
    if log:
        found = torch.where(zeros > 0, total.detach() - torch.inf, total)
    else:  # with one site at zero, the second derivative is not zero
        found = total.exp() * torch.where(zeros == 1, (chances * zero).sum(-1), zeros == 0)
    return found.to(kets.real.dtype)


def work(batch: int, sites: int, dim: int, operators: int, real: bool = False) -> Work:
    """Amplitudes twice and two gradients, a third of which stands for one pass. A float64 counts as two float32."""
    pairs, floats = batch * operators * sites, sites * dim * (0.5 if real else 1)
    return Work(pairs * (dim * (1 if real else 4) + 4) * 8 / 3, batch * (floats + operators), operators * floats, batch)


MEASURE_SITES = register(
    Operation(
        "measure_sites",
        measure_sites,
        operands={
            "kets": Operand("... sites dim", operands.KETS),
            "vectors": Operand("operators sites dim", operands.KETS, like="kets"),
        },
        options={"log": (True, False), "scaled": (False, True)},
        results=operands.PROBABILITIES,
        # What the gradient of the logarithm is multiplied by: the product, or with `log` whether that is not zero.
        kept={"factors": Buffer("... operators", torch.float64, for_backward=True)},
        work=work,
        follows_precision=False,
    )
)
