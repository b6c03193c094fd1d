"""Matrices with orthonormal columns."""

import torch
from torch import Tensor


def orthonormal_columns(matrix: Tensor) -> Tensor:
    """Gram-Schmidt on the columns of `[..., M, N]`, M ≥ N. Orthonormal ones come back as they are."""
    columns, triangle = torch.linalg.qr(matrix)
    flipped = triangle.detach().diagonal(0, -2, -1).real < 0  # Householder reflections leave each sign open
    return torch.where(flipped.unsqueeze(-2), -columns, columns)
