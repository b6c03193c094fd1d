"""Run an operation on its tensors' device, in pieces of the batch if its scratch memory would be large."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.backends.operations import NAMES, Buffers, Call, Operands
from qlayers.kernels import passes

SCRATCH_BYTES = 2**28
_FORWARD = {name: getattr(passes, f"{name}_forward") for name in NAMES}
_BACKWARD = {name: getattr(passes, f"{name}_backward") for name in NAMES}
_ALREADY_CURRENT = contextlib.nullcontext()


def _on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    elsewhere = tensor.is_cuda and tensor.get_device() != torch.cuda.current_device()
    return torch.cuda.device_of(tensor) if elsewhere else _ALREADY_CURRENT


def _is_empty(call: Call, operands: Operands) -> bool:
    batch, tokens, dim, rows, second_dim = call.sizes
    has_rows = operands.vectors is not None or operands.ids is not None
    return batch * tokens * dim * second_dim == 0 or (has_rows and rows == 0)


def _zero(tensors: Sequence[Tensor | None]) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.zero_()


def _piece_size(call: Call) -> int:
    """How many batch rows fit in the scratch memory. Operations that are left out need none that grows with them."""
    batch, tokens, dim, operators, second_dim = call.sizes
    if call.name in ("factored", "pair"):
        row_bytes = 8 * tokens * (dim * second_dim + operators + 64)
    elif call.name in ("dense", "packed"):
        row_bytes = (4 if call.name == "dense" else 12) * dim * (dim + 16) + operators * (dim // 16 + 4)
    else:
        return batch
    size = max(SCRATCH_BYTES // row_bytes, 1)
    # Whole tiles of matrices, and offsets that keep every tensor's alignment.
    return batch if size >= batch else size // 64 * 64 or size // 16 * 16 or size


def _pieces(call: Call, size: int, *groups: Sequence[Tensor | None]) -> Iterator[tuple[Any, ...]]:
    """For each piece of the batch, its call and its part of every tensor in every group."""
    batch = call.sizes.batch
    for first in range(0, batch, size):
        count = min(size, batch - first)
        parts = [
            [None if x is None else x.view(batch, -1, x.shape[-1])[first : first + count] for x in group]
            for group in groups
        ]
        yield call._replace(sizes=call.sizes._replace(batch=count)), *parts


def forward(call: Call, operands: Operands, buffers: Buffers) -> None:
    if _is_empty(call, operands):
        _zero(buffers)
        return
    run, size = _FORWARD[call.name], _piece_size(call)
    with _on_device_of(operands.state):
        if size == call.sizes.batch:
            run(call, operands, buffers)
            return
        for piece, inputs, outputs in _pieces(call, size, operands[:5], buffers):
            run(piece, Operands._make([*inputs, operands.vectors]), Buffers(*outputs))


def backward(call: Call, operands: Operands, buffers: Buffers, upstream: Tensor, out: Operands) -> None:
    if _is_empty(call, operands):
        _zero(out)
        return
    run, size = _BACKWARD[call.name], _piece_size(call)
    with _on_device_of(operands.state):
        if size == call.sizes.batch:
            run(call, operands, buffers, upstream, out)
            return
        share = None if out.vectors is None else torch.empty_like(out.vectors.zero_())
        for piece, inputs, saved, (incoming,), outputs in _pieces(
            call, size, operands[:5], buffers, [upstream], out[:5]
        ):
            run(
                piece,
                Operands._make([*inputs, operands.vectors]),
                Buffers(*saved),
                incoming,
                Operands._make([*outputs, share]),
            )
            if out.vectors is not None and share is not None:
                out.vectors.add_(share)
