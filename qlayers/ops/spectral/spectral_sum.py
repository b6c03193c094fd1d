"""A rule's function of the Hermitian part of each matrix, such as −tr A ln A. See `rules`."""

from torch import Tensor

from qlayers.backends import Call
from qlayers.ops.spectral.common import function_of, series, solve, solver_work, with_slopes
from qlayers.ops.spectral.eigh import ANY_MATRICES
from qlayers.ops.spectral.rules import OPTIONS
from qlayers.runtime.record import Operand, Work


def spectral_sum(matrices: Tensor, rule: str, alpha: float) -> Tensor:
    return series(matrices, rule, alpha).to(matrices.real.dtype)


def _forward(call: Call) -> None:
    terms, vectors = solve(call.matrices, call.rule, call.alpha, call.slopes is not None)
    call.result.copy_(terms.values.sum(-1))
    if vectors is not None:
        call.slopes.copy_(function_of(vectors, terms.slopes[..., :-1]))


def work(batch: int, dim: int, real: bool = False) -> Work:
    return solver_work(batch, dim, 0, real)


SPECTRAL_SUM = with_slopes(
    "spectral_sum", spectral_sum, _forward, {"matrices": Operand("... dim dim", ANY_MATRICES)}, OPTIONS, work
)
