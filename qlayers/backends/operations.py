"""The fused operations: what each one reads, and the buffers that a back end fills.

`reference.py` defines what each computes. Here `...` stands for any batch axes, which a back end reads as one.

=========  ===========================================================  ==================  ====================
Name       Operands                                                     Result              Kept for backward
=========  ===========================================================  ==================  ====================
polar      state, second (phase) [..., D]; mask [...]                   kets [..., D]
superpose  state, second (phase) [..., L, D]; weights, mask [..., L]    kets [..., D]       norms, [..., 2]
density    state [..., L, D]; weights, mask [..., L]                    rho [..., D, D]     norms
factored   as density; vectors [G, D]                                   real [..., G]       norms, [..., L, G]
packed     as factored                                                  real [..., G]       norms, [..., D, D]
pair       state [..., D], second [..., E]; vectors [G, D * E]          real [..., G]       norms, [..., G]
dense      state [..., D, D]; vectors [G, D]                            real [..., G]
applied    as dense                                                     real [..., G]       [..., G, D]
=========  ===========================================================  ==================  ====================

In `polar` and `superpose` the state is a real amplitude (float32, bfloat16 or float16, like the phase, which may be
absent), and with `ids` both are tables [V, D] whose rows are looked up. `superpose` also takes complex kets, with no
phase or ids. Every other ket or matrix is complex64, weights are float32, masks bool and ids int64. Weights and masks
may be absent. What the kept buffers hold is each back end's own affair.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# How weights become the coefficients of unit kets: as they are, scaled to sum to one, or the softmax of the norms.
Weighting = Literal["given", "trace", "norm"]
# The least exact arithmetic that the user allows in matrix products.
Precision = Literal["float32", "tf32", "bfloat16", "float16"]

NAMES = ("polar", "superpose", "density", "factored", "packed", "pair", "dense", "applied")
DOUBLE = (torch.float64, torch.complex128)  # which only the reference serves


class Operands(NamedTuple):
    """The inputs of an operation, or the gradients that are wanted for them."""

    state: Tensor
    second: Tensor | None = None
    ids: Tensor | None = None
    weights: Tensor | None = None
    mask: Tensor | None = None
    vectors: Tensor | None = None


class Buffers(NamedTuple):
    """What the forward pass writes. In the backward pass `result` is there for `superpose` alone."""

    result: Tensor
    norms: Tensor | None = None
    kept: Tensor | None = None


class Sizes(NamedTuple):
    batch: int
    tokens: int  # L; one where there is no such axis
    dim: int
    rows: int  # G, or the V of tables
    second_dim: int  # E; one outside `pair`


class Call(NamedTuple):
    """Everything but the tensors. The backward pass gets the same."""

    name: str
    weighting: Weighting
    precision: Precision
    sizes: Sizes


def _axes(name: str, operands: Operands) -> tuple[tuple[int, ...], Sizes]:
    state, second, ids, _, _, vectors = operands
    shape = tuple(state.shape)
    batch, tokens = shape[:-1] if ids is None else tuple(ids.shape), 1
    if name not in ("polar", "pair"):
        batch, tokens = batch[:-1], 1 if name in ("dense", "applied") else batch[-1]
    rows = vectors.shape[0] if vectors is not None else 0 if ids is None else shape[0]
    second_dim = second.shape[-1] if name == "pair" and second is not None else 1
    return batch, Sizes(math.prod(batch), tokens, shape[-1], rows, second_dim)


def sizes_of(name: str, operands: Operands) -> Sizes:
    return _axes(name, operands)[1]


def allocate(name: str, operands: Operands, train: bool) -> tuple[Buffers, Sizes]:
    """Make the empty buffers of a call. Without `train`, those that only the backward pass needs may be left out."""
    batch, sizes = _axes(name, operands)
    _, tokens, dim, rows, _ = sizes
    empty, device, real, complex_ = torch.empty, operands.state.device, torch.float32, torch.complex64
    norms = kept = None
    if name in ("polar", "superpose"):
        result = empty(*batch, dim, dtype=complex_, device=device)
    elif name == "density":
        result = empty(*batch, dim, dim, dtype=complex_, device=device)
    else:
        result = empty(*batch, rows, dtype=real, device=device)
    if name in ("superpose", "density", "factored", "packed", "pair"):
        norms = empty(*batch, 2 if name == "pair" else tokens, dtype=real, device=device)
    if name == "superpose":
        kept = empty(*batch, 2, dtype=real, device=device)
    elif name == "packed":
        kept = empty(*batch, dim, dim, dtype=real, device=device)
    elif name == "applied":
        kept = empty(*batch, rows, dim, dtype=complex_, device=device)
    elif train and name in ("factored", "pair"):
        kept = empty(*batch, tokens, rows, dtype=complex_, device=device)
    return Buffers(result, norms, kept), sizes
