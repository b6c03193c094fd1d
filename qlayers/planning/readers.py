"""The programs that read a chain. Each is planned once for a signature, and then called with links and tensors."""

from typing import Any

from qlayers.ops.measure.clamp_probabilities import CLAMP_PROBABILITIES
from qlayers.planning import measure, traces
from qlayers.planning.chain.bases import Basis
from qlayers.planning.chain.link import ANY, ENLARGED, MAPPED, Link
from qlayers.planning.chain.views import all_pairs, share_no_axis
from qlayers.planning.cost_model import cheapest
from qlayers.planning.forms import Rows
from qlayers.planning.planner import Planner, planner_for
from qlayers.planning.slots import as_complex, elementwise, expand, joint, ranked
from qlayers.runtime.programs import planned
from qlayers.runtime.sizes import fixed, sharpen
from qlayers.runtime.stages import Slot

_LARGEST_LATE_SCALE = 2**30


def finished(values: Slot, first: Link, second: Link, scale: float = 1.0) -> Slot:
    """Values of tr(ρσ), within the bounds that the two states' kinds give them."""
    kind = min(first.kind, second.kind)
    stage = values.block.stage
    has_been_clamped = kind == ANY and stage is not None and stage.operation is CLAMP_PROBABILITIES
    if scale == 1 and (has_been_clamped or measure.is_bounded(values)):
        return values
    return traces.clamped(values, ("any", "positive", "true")[kind], scale)


def _read(state: Link, operators: Link | None, over: Slot | None, scaled: bool, log: bool) -> Slot:
    """tr(ρ A_g), `[..., G]`, or with no operators the diagonal. `scaled` multiplies by D, and `over` takes maxima."""
    operators = operators or Basis(state.held, state.dim, False)
    sharpen(operators.batch[0])
    scale = fixed(state.dim) if scaled else 1
    early = scale > _LARGEST_LATE_SCALE
    planner = planner_for(state, operators, scale if early else 1)
    if over is None:
        found, batch = planner.read(state, operators), state.batch
    else:
        over = expand(over, *state.batch[: over.ndim])
        found, batch = planner.read_largest(state, operators, over), (*over.shape[:-1], *state.batch[over.ndim :])
    if not early:
        found = finished(found, state, operators, float(scale))
    return expand(elementwise(found, "log") if log else found, *batch)


def _log_terms(state: Link, vectors: Link, scaled: bool) -> tuple[Slot, Slot]:
    """For a state of products: the log-probabilities `[..., R, G]` of its unit kets, and their weights `[..., R]`."""
    planner = Planner()
    rows, theirs = planner.rows(state), planner.rows(vectors)
    assert rows is not None and theirs is not None
    tokens = joint(rows.tokens, (*state.batch, 1))
    logs = measure.of_each_ket(rows, measure.as_vectors(theirs, *vectors.batch)[0], True, scaled)
    return expand(logs, *tokens), expand(rows.coefficients(), *tokens)


def _trace(state: Link) -> Slot:
    return expand(Planner().trace(state), *state.batch)


def _overlap(first: Link, second: Link) -> Slot:
    """tr(ρσ), `[...]`."""
    planner, ways = planner_for(first, second), []
    if share_no_axis(first.batch, second.batch):
        ways = [all_pairs(planner, first, second), all_pairs(planner, second, first)]
    orders = [(first, second), (second, first)] if second.flags & (MAPPED | ENLARGED) else [(first, second)]
    found = cheapest(ways or [planner.paired(*pair) for pair in orders])
    return expand(finished(found, first, second), *joint(first.batch, second.batch))


def _purity(state: Link) -> Slot:
    return _overlap(state, state)


def _to_dense(state: Link) -> Slot:
    planner, ways = Planner(), []
    for packed in (False, True):
        ways.append(as_complex(planner.matrices(state, packed).hermitian().entries))
    return expand(cheapest(ways), *state.batch)


def _matrices(state: Link, layout: str) -> Slot:
    """`[..., D, D]` in a layout of `Matrices`. They are real if the state is, or if they are packed."""
    found = Planner().matrices(state, layout == "packed")
    return expand((found.hermitian() if layout == "hermitian" else found).entries, *state.batch)


def _cheaper_matrices(state: Link) -> Slot:
    """`[..., D, D]`, either packed or complex. A loop that multiplies them need not convert in every step."""
    planner = Planner()
    packed, plain = [planner.matrices(state, packs).entries for packs in (True, False)]
    return expand(cheapest([packed], [plain] if plain.is_complex() else []), *state.batch)


def outputs_of(rows: Rows, weights: Slot, batch: tuple[Any, ...]) -> tuple[Slot, ...]:
    """Factors that lie side by side come as `[..., R, sites, D_i]`. Several factors may broadcast."""
    tokens = joint(rows.tokens, (*batch, 1))
    rows = rows.map(lambda slot, own: ranked(slot, len(tokens) + own - 1))
    factors = [expand(x, *tokens) if len(rows.factors) == 1 else x for x in rows.factors]
    if rows.sites > 1:
        factors = [factors[0].reshape(*tokens, rows.sites, rows.dims[0])]
    return *factors, expand(weights, *tokens)


def rows_of(state: Link) -> Rows:
    rows = Planner().rows(state)
    assert rows is not None
    return rows


def _terms(state: Link, written_out: bool) -> tuple[Slot, ...]:
    """The factors of unit kets `[..., R, D_i]`, and then their weights `[..., R]`."""
    rows = rows_of(state)
    rows = rows.written_out() if written_out or rows.gate else rows
    units = rows._replace(weights=None, weighting="given").scaled()
    return outputs_of(units.separate(), rows.coefficients(), state.batch)


def _balanced_rows(state: Link) -> tuple[Slot, ...]:
    """The same for ρ = Σ_r w_r x_r x_r†, where the derivatives of the rows' lengths count too."""
    rows = rows_of(state).balanced()
    return outputs_of(rows, rows.whole_weights(), state.batch)


read, expectation = planned(_read, strict=True), planned(_read, name="expectation")
log_terms, trace, overlap, purity = planned(_log_terms), planned(_trace), planned(_overlap), planned(_purity)
to_dense, matrices, cheaper_matrices = planned(_to_dense), planned(_matrices), planned(_cheaper_matrices)
terms, balanced_rows = planned(_terms), planned(_balanced_rows)
