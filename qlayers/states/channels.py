"""Pushing states forward through a channel Σ_k K_k ρ K_k†: ket by ket, matrix by matrix, or by one superoperator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qlayers.ops.kets.gram import GRAM
from qlayers.ops.linalg.matmul import MATMUL, matmul
from qlayers.ops.linalg.unpack import UNPACK
from qlayers.ops.measure.measure_kets import MEASURE_KETS
from qlayers.ops.measure.measure_matrix_projectors import MEASURE_MATRIX_PROJECTORS
from qlayers.runtime import plan
from qlayers.runtime.autograd import run_in_any_precision
from qlayers.runtime.tensors import known
from qlayers.states import pure
from qlayers.states.dense import Dense
from qlayers.states.density import DensityMatrix
from qlayers.states.weighted import from_rows


def as_kets(rho: DensityMatrix) -> bool:
    return rho.num_kets is not None and not known(rho.num_kets > rho._dim)


def kets_after(rho: DensityMatrix, kraus: Tensor) -> int | None:
    if rho.num_kets is None or not as_kets(rho) or known(rho.num_kets * kraus.shape[-3] > kraus.shape[-2]):
        return None
    return rho.num_kets * kraus.shape[-3]


def measuring(batch: Sequence[int], kets: int | None, dim: int, operators: int) -> plan.Steps:
    """Roughly the work of measuring such states."""
    sizes = {"batch": math.prod(batch), "dim": dim, "operators": operators}
    return (
        [(MEASURE_MATRIX_PROJECTORS, sizes)]
        if kets is None or known(kets > dim)
        else [(MEASURE_KETS, sizes | {"tokens": kets})]
    )


def cost_of_rows(device: torch.device) -> float:
    """Of taking a mixture's unit kets and their weights."""
    return plan.cost_of_calls(device, fused=1, launches=8)


@plan.remembered
def _costs_for_matrices(states: int, kraus: Sequence[int], device: torch.device) -> tuple[float, float]:
    """Of two products for each, and of one superoperator for all."""
    count, dim_out, dim = kraus
    left = {"batch": states, "rows": dim_out, "terms": count * dim, "columns": dim_out}
    right = {"batch": 1, "rows": states * dim, "terms": dim, "columns": count * dim_out}
    making = {"batch": 1, "rows": 2 * dim * dim_out, "terms": count, "columns": 2 * dim * dim_out}
    applying = {"batch": 1, "rows": states, "terms": dim * dim, "columns": dim_out * dim_out, "parts": 1}
    at_once = [(MATMUL, making), (MATMUL, applying), (MATMUL, applying | {"terms": 1})]
    packing = plan.cost_of_calls(device, fused=1, launches=12)
    return plan.cost_of([(MATMUL, left), (MATMUL, right)], device), plan.cost_of(at_once, device) + packing


def cost_of_pushing(rho: DensityMatrix, kraus: Tensor) -> float:
    states, kets, (count, dim_out, dim) = math.prod(rho.batch_shape), rho.num_kets, kraus.shape
    if kets is None or not as_kets(rho):
        return min(_costs_for_matrices(states, kraus.shape, rho.device))
    steps = [(MATMUL, {"batch": 1, "rows": states * kets, "terms": dim, "columns": count * dim_out})]
    if kets_after(rho, kraus) is None:
        steps.append((GRAM, {"batch": states, "tokens": kets * count, "dim": dim_out}))
    return plan.cost_of(steps, rho.device) + cost_of_rows(rho.device)


def sandwich(matrices: Tensor, kraus: Tensor) -> Tensor:
    """Σ_k K_k M K_k†. The first product lays its result out as the second reads it."""
    count, dim_out, dim = kraus.shape[-3:]
    right = kraus.flatten(-3, -2).mH
    if kraus.ndim == 3 and plan.counts_calls(matrices):
        half = matmul(matrices.flatten(0, -2), right).view(*matrices.shape[:-2], dim * count, dim_out)
    else:
        half = matmul(matrices, right)
        half = half.reshape(*half.shape[:-2], dim * count, dim_out)
    left = kraus.movedim(-3, -1).flatten(-2)
    return matmul(left.expand(*half.shape[:-2], dim_out, dim * count), half)


def _superoperator(kraus: Tensor) -> Tensor:
    """The real `[D², D_out²]` that takes packed matrices to packed matrices."""
    joint = torch.einsum("kia,kjb->abij", kraus, kraus.conj())
    return (joint.real + joint.imag.transpose(0, 1)).flatten(2).flatten(0, 1)


def apply(rho: DensityMatrix, kraus: Tensor) -> DensityMatrix:
    """To each state by itself. The operators may have batch axes."""
    count, dim_out, _ = kraus.shape[-3:]
    if as_kets(rho):
        rows, weights = rho._rows()
        images = matmul(pure.written_out(rows), kraus.flatten(-3, -2).mT)
        if known(count == 1):
            return from_rows(images, weights)._settled()
        weights = weights.unsqueeze(-1).expand(*weights.shape, count)
        return from_rows(images.unflatten(-1, (count, dim_out)).flatten(-3, -2), weights.flatten(-2))._settled()
    if kraus.ndim == 3 and rho.batch_shape:
        in_turn, at_once = _costs_for_matrices(math.prod(rho.batch_shape), kraus.shape, rho.device)
        if at_once < in_turn:
            packed = matmul(rho._packed().flatten(-2), _superoperator(kraus)).unflatten(-1, (dim_out, dim_out))
            return Dense(run_in_any_precision(UNPACK, packed), hermitian=True)
    return Dense(sandwich(rho._matrices(), kraus))


def push(rho: DensityMatrix, kraus: Tensor) -> DensityMatrix:
    """`apply` operators `[K, D_out, D]`, to the base states where a state pools some."""
    return rho._transform(lambda states: apply(states, kraus), kraus.shape[0] == 1)
