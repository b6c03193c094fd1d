"""Programs that are not linear readers: conditioning, matrix products of states, gates on kets, and constraints."""

from collections.abc import Iterator

import torch

from qlayers.ops.linalg.orthonormalize import ORTHONORMALIZE
from qlayers.ops.overlap.matrix_product_diagonal import MATRIX_PRODUCT_DIAGONAL
from qlayers.ops.overlap.mixture_product_diagonal import MIXTURE_PRODUCT_DIAGONAL
from qlayers.ops.tensor.reciprocal import RECIPROCAL
from qlayers.planning import readers, subsystems, traces
from qlayers.planning.chain.bases import Basis
from qlayers.planning.chain.link import TRUE, Link
from qlayers.planning.chain.maps import Channel, PartialTrace
from qlayers.planning.contraction import contract, labels
from qlayers.planning.cost_model import cheapest
from qlayers.planning.forms import Matrices, Rows
from qlayers.planning.planner import Planner
from qlayers.planning.slots import add, as_complex, constant, expand, joint, ones, ranked, squared_modulus, times
from qlayers.planning.subsystems import Dims
from qlayers.runtime.programs import planned
from qlayers.runtime.stages import Slot, emit


def _without_interference(planner: Planner, state: Link, ket: Slot, dims: Dims, on: Dims) -> Slot:
    """The probability of finding the unit ket if no terms cancelled, to which its rounding is relative."""
    reduced, names = PartialTrace(state, dims, on), labels(len(dims))
    whole = subsystems.split(planner.read(state, Basis(state.held, state.dim, False)), dims)
    summed = contract(f"...{names}->...{subsystems.word(names, on)}", whole.detach())
    summed = summed.reshape(*whole.shape[: -len(dims)], reduced.dim)
    marginal = cheapest([summed, planner.read(reduced, Basis(state.held, reduced.dim, False)).detach()])
    return contract("...d,...d->...", marginal, squared_modulus(ket.detach()))


def _condition(state: Link, ket: Link, dims: Dims, on: Dims, as_kets: bool, careful: bool) -> tuple[Slot, ...]:
    """The probability of finding the subsystems `on` in the ket, the same before rounding is taken for zero, and then
    the rows or packed matrices that are left.

    Rounding is judged by the probability's own terms if `careful`, and else by the trace, which bounds them.
    """
    planner, batch = Planner(), joint(state.batch, ket.batch)
    found = readers.rows_of(ket).written_out().scaled().factors[0]  # [..., 1, d]
    left = Channel(state, contract("...*->...", found), True, False, dims, on)
    unit = found.reshape(*found.shape[:-2], found.shape[-1])
    if careful:
        terms = _without_interference(planner, state, unit, dims, on)
    else:
        terms = ones(state.held) if state.kind == TRUE else planner.trace(state).detach()

    def normalised(form: Rows | Matrices, floor: float) -> tuple[Slot, ...]:
        traces_ = contract("...k->...", form.coefficients() if isinstance(form, Rows) else form.diagonal())
        shape = joint(traces_.shape, terms.shape)
        floors = expand(contract("...->...", terms, scale=floor), *shape)
        inverse, kept = [
            x.reshape(*shape) for x in emit(RECIPROCAL, expand(traces_, *shape).flatten(), floors.flatten(), 0.0)
        ]
        chances = [expand(x, *batch) for x in (readers.finished(kept, state, ket), traces_.detach())]
        if isinstance(form, Matrices):
            return *chances, expand(form.weighed(inverse).entries, *batch)
        rows = form.balanced().weighed(inverse)
        return *chances, *readers.outputs_of(rows, rows.whole_weights(), batch)

    # Rounding in the amplitudes is squared, whereas that in a matrix's entries is not.
    rows, rounding = planner.rows(left), 4 * torch.finfo(state.held.dtype).eps
    ways = [] if rows is None else [normalised(rows if as_kets else rows.matrices(True), rounding**2)]
    return cheapest(ways, [] if as_kets else [normalised(planner.matrices(left, True), rounding)])


def _products(planner: Planner, first: Link, second: Link, diagonal: bool) -> Iterator[Slot]:
    batch, (ours, theirs) = joint(first.batch, second.batch), [planner.rows(link) for link in (first, second)]
    left, right = [planner.matrices(link, False) for link in (first, second)]
    rho, sigma = left.hermitian().entries, right.hermitian().entries
    column = "i" if diagonal else "k"
    result = "...i" if diagonal else "...ik"
    yield contract(f"...ij,...j{column}->{result}", rho, sigma)
    if diagonal and left.entries.is_complex() and right.entries.is_complex():
        yield emit(MATRIX_PRODUCT_DIAGONAL, *[expand(ranked(x.entries, len(batch) + 2), *batch) for x in (left, right)])
    if diagonal and ours is not None and theirs is not None:
        pair = [x.map(lambda slot, own: ranked(slot, len(batch) + own)) for x in traces.in_one_weighting(ours, theirs)]
        yield emit(
            MIXTURE_PRODUCT_DIAGONAL, *pair[0].operands(batch)[:3], *pair[1].operands(batch)[:3], pair[0].weighting
        )
    x, y = [rows and rows.written_out().scaled() for rows in (ours, theirs)]
    if x is not None:  # ρσ = Σ_r w_r x_r (x_r† σ)
        images = [contract("...rj*,...jk->...rk", x.factors[0], sigma)]
        if y is not None:
            products = contract("...rj*,...sj->...rs", x.factors[0], times(y.factors[0], y.weights, 1))
            images.append(contract("...rs,...sk*->...rk", products, y.factors[0]))
        yield contract(f"...ri,...r{column}->{result}", x.factors[0], times(cheapest(images), x.weights, 1))
    if y is not None:
        image = times(contract("...ij,...sj->...si", rho, y.factors[0]), y.weights, 1)
        yield contract(f"...si,...s{column}*->{result}", image, y.factors[0])


def _product(first: Link, second: Link, diagonal: bool) -> Slot:
    """ρσ, or its diagonal."""
    batch = joint(first.batch, second.batch)
    found = cheapest(map(as_complex, _products(Planner(), first, second, diagonal)))
    return expand(ranked(found, len(batch) + 2 - diagonal), *batch)


def _evolve_kets(kets: Slot, unitary: Slot, dims: Dims | None, on: Dims, complex_result: bool) -> Slot:
    found = subsystems.on_kets(kets, unitary, dims, on) if dims else contract("...j,...ij->...i", kets, unitary)
    return as_complex(found) if complex_result else found


def _isometry(offset: Slot, transposed: bool) -> Slot:
    """Orthonormal columns from a parameter `[..., N, 2]`. See `layers.parameters.isometry`."""
    matrix = offset.view(offset.dtype.to_complex(), *offset.shape[:-1])
    shape = matrix.shape
    matrix = contract("ij->ji", matrix) if transposed else matrix.flatten(0, -2)
    origin = constant(matrix, "identities", matrix.shape[0], matrix.shape[1], matrix.dtype)
    found = emit(ORTHONORMALIZE, add(matrix, origin))
    return contract("ij->ji", found) if transposed else found.reshape(*shape)


def _einsum(equation: str, first: Slot, second: Slot) -> Slot:
    """See `contraction.contract`."""
    return contract(equation, first, second)


condition, product, evolve_kets = planned(_condition), planned(_product), planned(_evolve_kets)
isometry, einsum = planned(_isometry), planned(_einsum)
