"""Checks of values in one launch each, where torch takes four to fourteen. None waits for the device."""

import triton.language as tl
from torch import Tensor

from qlayers.kernels.common.chunking import on_device
from qlayers.kernels.common.launch import Options, cdiv, kernel, launch, parts_of
from qlayers.kernels.common.tiles import gather_numbers, locate, program

_OPTIONS = Options(debug=True)  # or Triton would drop the assert
_BLOCK = tl.constexpr(256)


@kernel
def range_check_kernel(
    values: tl.tensor,
    mask: tl.tensor,
    count: tl.int64,
    limit: tl.int64,
    BOUNDED: tl.constexpr,
    MESSAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = program() * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(values + index, locate(None, mask, index, index < count, 0)[1], 0)
    outside = (value < 0) | (value >= limit) if BOUNDED else value < 0
    tl.device_assert(tl.max(outside.to(tl.int32)) == 0, MESSAGE)


def guard(values: Tensor, mask: Tensor | None, limit: int | None, message: str) -> None:
    """Fail on the device if an entry that the mask lets through is negative, or not below a positive limit."""
    count = values.numel()
    launch(
        range_check_kernel,
        cdiv(count, 1024),
        _OPTIONS,
        values,
        mask,
        count,
        limit or 0,
        limit is not None,
        message,
        1024,
    )


@kernel
def offsets_check_kernel(offsets: tl.tensor, sets: tl.int64, tokens: tl.int64, MESSAGE: tl.constexpr) -> None:
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    first = tl.load(offsets + index, index < sets, 0)
    end = tl.where(index + 1 < sets, tl.load(offsets + index + 1, index + 1 < sets, 0), tokens)
    wrong = (end < first) | ((index == 0) & (first != 0))
    tl.device_assert(tl.max(wrong.to(tl.int32)) == 0, MESSAGE)


def forbid_bad_offsets(offsets: Tensor, tokens: int, message: str) -> None:
    """Fail on the device unless the offsets start at zero, never fall, and do not pass the number of tokens."""
    arguments = _OPTIONS, offsets, len(offsets), tokens, message
    on_device(offsets.get_device(), launch, offsets_check_kernel, cdiv(len(offsets), _BLOCK.value), *arguments)


@kernel
def kets_check_kernel(
    matrices: tl.tensor,
    count: tl.int64,
    dim: tl.int64,
    trace_tolerance: tl.tensor,
    tolerance: tl.tensor,
    PARTS: tl.constexpr,
    MESSAGE: tl.constexpr,
) -> None:
    """One program reads until it finds what no density matrix has. For kets, the first trace is mostly enough."""
    local = tl.arange(0, _BLOCK).to(tl.int64)[None, :]
    matrix, faults = tl.full((), 0, tl.int64), tl.full((), 0, tl.int32)
    while (matrix < count) & (faults == 0):
        first, diagonal = matrix * dim * dim, tl.full((1, _BLOCK), 0, tl.float32)
        for start in range(0, dim, _BLOCK):
            places = first + (start + local) * (dim + 1)
            diagonal += gather_numbers(matrices, places, start + local < dim, PARTS)[0].to(tl.float32)
        faults = tl.where(tl.abs(tl.sum(diagonal) - 1) <= trace_tolerance, 0, 1)
        done = tl.full((), 0, tl.int64)
        while (done < dim * dim) & (faults == 0):
            entry = done + local
            x, y = gather_numbers(matrices, first + entry, entry < dim * dim, PARTS)
            u, v = gather_numbers(matrices, first + entry % dim * dim + entry // dim, entry < dim * dim, PARTS)
            re, im = x.to(tl.float32) - u.to(tl.float32), y.to(tl.float32) + v.to(tl.float32)
            faults = tl.max(tl.where(re * re + im * im <= tolerance * tolerance, 0, 1))
            done += _BLOCK
        matrix += 1
    tl.device_assert(faults != 0, MESSAGE)


def forbid_density_matrices(matrices: Tensor, trace_tolerance: float, tolerance: float, message: str) -> None:
    """Fail on the device if all of these square matrices are Hermitian and of trace one."""
    dim = matrices.shape[-1]
    arguments = matrices, matrices.numel() // dim**2, dim, trace_tolerance, tolerance, parts_of(matrices), message
    on_device(matrices.get_device(), launch, kets_check_kernel, 1, _OPTIONS, *arguments)
