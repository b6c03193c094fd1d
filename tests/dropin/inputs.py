"""Inputs of any batch size and length, for the layers' table."""

import torch

import qlayers as ql
from qlayers import functional as F

V, D, E, G = 23, 6, 4, 5


def ids(batch, length):
    return torch.randint(V, (batch, length))


def kets(*shape):
    return torch.randn(*shape, dtype=torch.complex64)


def weights_and_mask(batch, length):
    mask = torch.rand(batch, length) < 0.7
    mask[:, 0] = True
    return torch.rand(batch, length) + 0.1, mask


def tokens(batch, length):
    return kets(batch, length, D), *weights_and_mask(batch, length)


def mixture(batch, length):
    return (F.mix(*tokens(batch, length)),)


def matrix(batch, length):
    return (ql.DensityMatrix.from_dense(F.mix(*tokens(batch, length)).to_dense()),)


def two_kets(batch, length):
    return kets(batch, length, D), kets(batch, length, E)


def product(batch, length):
    return (F.tensor_product(*two_kets(batch, length)),)
