"""Real parameters, and the complex or constrained values that `forward` computes from them."""

import torch
from torch import Tensor, nn

from qlayers._torch_workarounds import install_workarounds
from qlayers.ops.embedding.lift import LIFT, SHORTEST, lift
from qlayers.ops.linalg.orthonormalize import orthonormalised
from qlayers.runtime import checks, plan
from qlayers.runtime.autograd import run
from qlayers.runtime.tensors import parts, plus
from qlayers.states.pure import as_complex

Device = torch.device | str | None


def pairs(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    """An uninitialised complex parameter, as real and imaginary parts on a last axis."""
    return nn.Parameter(torch.empty(*shape, 2, device=device, dtype=checks.parameter_dtype(dtype)))


def from_pairs(parameter: Tensor) -> Tensor:
    """Read a parameter `[..., 2]` of real and imaginary parts as a complex tensor, in at least single precision."""
    if traced := torch.compiler.is_compiling():
        install_workarounds()
    if parameter.dtype not in (torch.float32, torch.float64):
        parameter = parameter.float()
    # A view of a flat buffer may start in the middle of a complex number, and a traced graph cannot ask.
    elif traced or parameter.storage_offset() % 2:
        return torch.complex(*parameter.unbind(-1))
    return torch.view_as_complex(parameter.contiguous())


def shortest_row(layer: nn.Module, parameter: Tensor) -> float:
    """The length to which a layer lifts its learned vectors, so that weight decay cannot blow their gradient up."""
    return SHORTEST if layer.training and parameter.requires_grad else 0.0


def lifted(layer: nn.Module, parameter: Tensor, axes: int) -> Tensor:
    """A parameter whose last `axes` axes make one vector, with those that are too short lifted."""
    shortest = shortest_row(layer, parameter)
    if not shortest:
        return parameter
    rows = parameter.flatten(-axes)
    rows = lift(rows, shortest) if rows.dtype == torch.float64 else run(LIFT, rows.float(), shortest)
    return rows.view(parameter.shape)


def to_pairs(values: Tensor) -> nn.Parameter:
    """A parameter that starts at a copy of complex values."""
    return nn.Parameter(parts(as_complex(values.detach())).clone(memory_format=torch.contiguous_format))


def start_gaussian(parameter: Tensor, dim: int, norm: float = 1.0) -> None:
    """Fill a parameter so that `dim` of its complex entries have about the given norm."""
    nn.init.normal_(parameter, std=norm * max(2 * dim, 1) ** -0.5)


def _origin(like: Tensor) -> Tensor:
    """The isometry that an offset of zero stands for: identity matrices, one under another."""
    rows, columns = like.shape
    if rows == columns or columns == 0:
        return torch.eye(rows, columns, dtype=like.dtype, device=like.device)
    if plan.counts_calls(like) and rows and rows % columns == 0:
        blocks = rows // columns
        return torch.eye(columns, dtype=like.dtype, device=like.device).mul_(blocks**-0.5).repeat(blocks, 1)
    ones = torch.eye(columns, dtype=like.real.dtype, device=like.device).repeat(-(-rows // columns), 1)[:rows]
    return (ones * ones.sum(0).rsqrt()).to(like.dtype)


def start_offset(offset: Tensor, rows: int) -> None:
    """Start an isometry of so many rows far enough from the origin to be complex, and near enough to be stable."""
    start_gaussian(offset, rows, 0.5)


def isometry(offset: Tensor) -> Tensor:
    """Orthonormal columns `[M, N]` from any complex offset `[M, N]`.

    Gram-Schmidt has no gradient at a singular matrix. Measured from the origin, weight decay does not lead to one.
    """
    return orthonormalised(plus(offset, _origin(offset)))


def stacked_isometry(offset: Tensor) -> Tensor:
    """Complex blocks M_k `[..., R, D]` with Σ_k M_k† M_k = I from a parameter `[..., R, D, 2]`."""
    return isometry(from_pairs(offset).flatten(0, -2)).unflatten(0, offset.shape[:-2])


def offset_of(matrix: Tensor, message: str) -> Tensor:
    """The offset whose `isometry` is the given matrix, which must have orthonormal columns."""
    matrix = as_complex(matrix.detach())
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    checks.forbid(~((matrix.mH @ matrix - identity).abs() < 1e-2), message)
    return matrix - _origin(matrix)
