"""Real parameters, and the complex or constrained values that `forward` computes from them."""

import torch
from torch import Tensor, nn

from qlayers._torch_workarounds import install_workarounds
from qlayers.layers.read_only import value_of
from qlayers.ops.embedding.damp_short_rows import DAMP_SHORT_ROWS, SHORTEST
from qlayers.ops.tensor.constant import constant
from qlayers.planning import operations
from qlayers.runtime import checks
from qlayers.runtime.programs import run_in_any_precision
from qlayers.runtime.record import name_of
from qlayers.runtime.tensors import parts
from qlayers.states.pure import as_complex, widened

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
    """The length below which a learned vector's gradient is damped, so that weight decay cannot blow it up."""
    return SHORTEST if layer.training and parameter.requires_grad else 0.0


def damped(layer: nn.Module, parameter: Tensor, axes: int) -> Tensor:
    """A parameter whose last `axes` axes make one vector, with the gradients of short vectors damped."""
    shortest = shortest_row(layer, parameter)
    if not shortest:
        return parameter
    rows = parameter.flatten(-axes)
    rows = rows if rows.dtype == torch.float64 else rows.float()
    return run_in_any_precision(DAMP_SHORT_ROWS, rows, shortest).view(parameter.shape)


def to_pairs(values: Tensor) -> nn.Parameter:
    """A parameter that starts at a copy of complex values."""
    return nn.Parameter(parts(as_complex(values.detach())).clone(memory_format=torch.contiguous_format))


def start_gaussian(parameter: Tensor, dim: int, norm: float = 1.0) -> None:
    """Fill a parameter so that `dim` of its complex entries have about the given norm."""
    nn.init.normal_(parameter, std=norm * max(2 * dim, 1) ** -0.5)


def start_offset(offset: Tensor, rows: int) -> None:
    """Start an isometry of so many rows far enough from the origin to be complex, and near enough to be stable."""
    start_gaussian(offset, rows, 0.5)


def isometry(offset: Tensor, transposed: bool = False) -> Tensor:
    """Complex blocks M_k `[..., R, D]` with Σ_k M_k† M_k = I from a parameter `[..., R, D, 2]`.

    They are Gram-Schmidt on the columns of origin + offset, where the origin is identity matrices, one under another.
    Gram-Schmidt has no gradient at a singular matrix. Measured from the origin, weight decay does not lead to one.
    With `transposed`, it is the rows of one matrix that are made orthonormal.
    """
    return operations.isometry(widened(value_of(offset)), transposed)


def offset_of(matrix: Tensor, message: str) -> Tensor:
    """The offset whose `isometry` is the given matrix, which must have orthonormal columns."""
    matrix = as_complex(matrix.detach())
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    checks.forbid(~((matrix.mH @ matrix - identity).abs() < 1e-2), message)
    return matrix - constant(matrix, "identities", matrix.shape[0], matrix.shape[1], name_of(matrix.dtype))
