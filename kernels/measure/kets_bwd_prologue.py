"""All that comes before the Born rule's backward products, in one launch: the planes of their four operands.

The amplitudes' gradient is scaled tile by tile, along the axis that a product does not contract, so each product gets
its own planes. A ket or an operator whose gradient is tiny beside the others' thus keeps its precision, and nothing
needs to read the gradient beforehand.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from qlayers.backends import Call
from qlayers.kernels.common.keywords import launch_by_name
from qlayers.kernels.common.launch import cdiv, floats, kernel, parts_of, splits
from qlayers.kernels.common.numerics import UNIT_INVERSE, scale_and_inverse
from qlayers.kernels.common.sort_padding import Order, ket_at
from qlayers.kernels.common.tiles import alternate_columns, load, program, store_halves
from qlayers.kernels.kets.normalize_fwd import empty_planes, pack_rows, pack_tile, packing, pitch_of
from qlayers.kernels.pool.max_gradient import Winners, received

TILE = tl.constexpr(128)  # the side of a product's tiles
CHUNK = tl.constexpr(64)  # so many terms of a product share a scale


class Product(NamedTuple):
    weighed: Tensor | None = None  # planes [kets, the parts of all operators]
    scales: Tensor | None = None  # [chunks, the other axis in whole tiles]; they also undo the units' scale
    units: Tensor | None = None  # planes of the doubled vectors, or of the kets


_UNWANTED = Product()


@triton.jit
def whole_tiles(size: tl.tensor) -> tl.tensor:
    return tl.cdiv(size, TILE).to(tl.int64) * TILE


@kernel
def measure_kets_bwd_prologue_kernel(
    amplitudes: tl.tensor,
    upstream: tl.tensor,
    wins: tl.tensor,
    ties: tl.tensor,
    norms: tl.tensor,
    coefficients: tl.tensor,
    kets: tl.tensor,
    vectors: tl.tensor,
    vector_norms: tl.tensor,
    by_ket: tl.tensor,
    ket_scales: tl.tensor,
    vector_planes: tl.tensor,
    by_operator: tl.tensor,
    operator_scales: tl.tensor,
    ket_planes: tl.tensor,
    order: tl.tensor,
    slots: tl.int64,
    rows: tl.int64,
    group: tl.int64,
    width: tl.tensor,
    dim: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """The first programs take tiles of the amplitudes' gradient, the next pack the vectors, and the last the kets."""
    KETS: tl.constexpr = TILES.kets
    VECTORS: tl.constexpr = TILES.vectors
    PARTS: tl.constexpr = VECTORS.parts
    pitch = pitch_of(width)
    across = pitch // CHUNK
    vector = (program() - tl.cdiv(rows, CHUNK) * across) * KETS.rows
    ket = vector - tl.cdiv(width // PARTS, KETS.rows) * KETS.rows
    if vector < 0:
        down, chunk = program() // across, tl.program_id(0) % across
        slot, start = down * CHUNK + tl.arange(0, CHUNK), chunk * CHUNK
        row = ket_at(order, slots, slot)
        live = tl.load(norms + row, row < rows, 0.0) != 0
        factor = received(
            upstream, wins, ties, row, live, chunk * (CHUNK // PARTS), group, 1, width // PARTS, CHUNK // PARTS
        )
        tile = load(amplitudes, row, live, start, width, CHUNK)
        tile *= alternate_columns(factor, factor) if PARTS == 2 else factor
        if by_ket is not None:
            scale, inverse = scale_and_inverse(tl.max(tl.abs(tile), 1))
            store_halves(by_ket, slot, slot < rows, start, pitch, tile * scale[:, None], KETS.split)
            tl.store(ket_scales + chunk * whole_tiles(rows) + slot, inverse * UNIT_INVERSE, slot < rows)
        if by_operator is not None:
            if coefficients is not None:
                tile *= tl.load(coefficients + row, live, 0.0)[:, None]
            scale, inverse = scale_and_inverse(tl.max(tl.abs(tile), 0))
            store_halves(by_operator, slot, slot < rows, start, pitch, tile * scale[None, :], KETS.split)
            column = start + tl.arange(0, CHUNK)
            tl.store(operator_scales + down * whole_tiles(width) + column, inverse * UNIT_INVERSE, column < width)
    elif ket < 0:
        pack_rows(vectors, vector_norms, vector_planes, vector, width // PARTS, dim, VECTORS)
    elif kets is not None:
        place = ket + tl.arange(0, KETS.rows)
        source = ket_at(order, slots, place)
        counts = tl.load(norms + source, place < rows, 0.0) != 0
        pack_tile(kets, source, counts, None, ket_planes, place, place < rows, dim, KETS)


def backward_operands(
    call: Call,
    coefficients: Tensor | None,
    to_kets: bool,
    ket_planes: Tensor | None,
    order: Order,
    winners: Winners,
    group: int,
) -> tuple[Product, Product, Tensor]:
    """The operands of the products to the kets and to the vectors, where those are wanted, and the vectors' norms.

    A row of the upstream gradient serves a `group` of kets. Unless their planes are given, in the order's slots,
    the call has the kets.
    """
    vectors, split, count = call.vectors, splits(call), call.batch * call.tokens
    width = parts_of(vectors) * call.operators
    dim, parts = vectors.shape[1], parts_of(vectors if call.kets is None else call.kets)
    down, across = cdiv(count, CHUNK.value), cdiv(width, CHUNK.value)
    first = second = _UNWANTED
    kets = None
    if to_kets:
        planes = empty_planes(vectors, width, parts * dim, split)
        first = Product(
            empty_planes(vectors, count, width, split), floats(vectors, across, count + -count % TILE.value), planes
        )
    if call.vectors_gradient is not None:
        if ket_planes is None:
            kets, ket_planes = call.kets, empty_planes(vectors, count, parts * dim, split)
        second = Product(
            empty_planes(vectors, count, width, split), floats(vectors, down, width + -width % TILE.value), ket_planes
        )
    tiles, options = packing(dim, parts, parts_of(vectors), split)
    rows, vector_norms = tiles.kets.rows, floats(vectors, call.operators)
    programs = down * across + cdiv(call.operators, rows) + (0 if kets is None else cdiv(count, rows))
    launch_by_name(
        measure_kets_bwd_prologue_kernel,
        programs,
        options,
        amplitudes=call.amplitudes,
        upstream=call.result_gradient,
        wins=winners.wins,
        ties=winners.ties,
        norms=call.norms,
        coefficients=coefficients,
        kets=kets,
        vectors=vectors,
        vector_norms=vector_norms,
        by_ket=first.weighed,
        ket_scales=first.scales,
        vector_planes=first.units,
        by_operator=second.weighed,
        operator_scales=second.scales,
        ket_planes=second.units,
        order=order.table,
        slots=order.slots,
        rows=count,
        group=group,
        width=width,
        dim=dim,
        TILES=tiles,
    )
    return first, second, vector_norms
