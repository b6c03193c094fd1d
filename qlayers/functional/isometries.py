"""Matrices with orthonormal columns."""

import torch
from torch import Tensor

from qlayers.pure import parts


def orthonormal_columns(matrix: Tensor) -> Tensor:
    """Gram-Schmidt on the columns of `[..., M, N]`, M ≥ N. Orthonormal ones come back as they are."""
    if matrix.is_complex() and torch.compiler.is_compiling():
        return _through_real_blocks(matrix)
    columns, triangle = torch.linalg.qr(matrix)
    flipped = triangle.detach().diagonal(0, -2, -1).real < 0  # Householder reflections leave each sign open
    return torch.where(flipped.unsqueeze(-2), -columns, columns)


def _through_real_blocks(matrix: Tensor) -> Tensor:
    """Write each a + ib as [[a, -b], [b, a]]. Inductor (torch 2.13) gives a complex QR a wrong gradient, silently."""
    real, imaginary = parts(matrix).unbind(-1)
    blocks = torch.stack([torch.stack([real, -imaginary], -1), torch.stack([imaginary, real], -1)], -3)
    columns = orthonormal_columns(blocks.flatten(-2).flatten(-3, -2))
    return torch.complex(columns[..., 0::2, 0::2], columns[..., 1::2, 0::2])
