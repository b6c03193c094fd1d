"""The recurrence h_t = Σ_k K_k h_{t−1} K_k† + ρ_t along the last batch axis."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from qlayers.ops.sequence.channel_scan import CHANNEL_SCAN
from qlayers.ops.sequence.delay import DELAY
from qlayers.planning import measure
from qlayers.planning.chain.bases import Form, Kets
from qlayers.planning.chain.link import MAPPED, POSITIVE, UNBOUNDED, Link, Planner
from qlayers.planning.chain.views import Expand, Index, flat
from qlayers.planning.contraction import contract
from qlayers.planning.forms import Matrices, unit
from qlayers.planning.slots import add, any_to, as_complex, concat, expand, narrow, ranked, squared_norm, take
from qlayers.runtime.sizes import estimate, fixed
from qlayers.runtime.stages import Slot, emit
from qlayers.runtime.tensors import broadcast

_BLOCKS = (1, 2, 4, 7)  # the numbers of blocks into which the lags may be split


def may_pay_to_pull_back(length: int, dim: int, vectors: int = 1) -> bool:
    """Whether pulling back can beat the scan. It reads each step with up to T · G vectors instead of a few matrices."""
    return dim >= 16 and 0 < length <= 256 and length * vectors <= 4 * dim * dim


class Recurrence(Link):
    """The states h_1 to h_T, `[..., T]`. A masked step leaves the state unchanged.

    `bounded` promises that there is one Kraus operator, and that its first T powers are far from overflowing. The
    operators can then be pulled back through time. With a mask, that needs two tensors of indices `[..., T]`.
    `counting` lists each sequence's unmasked steps, followed by −1. `taken` gives the number of unmasked steps so far,
    as a flat index into an array with T + 1 entries for each sequence.
    """

    def __init__(
        self, start: Link, inputs: Link, kraus: Any, mask: Any, counting: Any, taken: Any, bounded: bool
    ) -> None:
        batch = broadcast("start and inputs", (*start.batch, 1), inputs.batch, *[] if mask is None else [mask.shape])
        kind, self.bounded = min(start.kind, inputs.kind, POSITIVE), bounded
        super().__init__(
            (start, inputs), (kraus, mask, counting, taken), (bounded,), batch, start.dim, kind, MAPPED | UNBOUNDED
        )

    @property
    def num_kets(self) -> Any:
        return None

    def _parents_skipping(self) -> tuple[Link, ...]:
        assert self.wanted is not None
        sequences = any_to(self.wanted, (*self.batch[:-1], 1))
        return self.parents[0].skipping(sequences.reshape(*sequences.shape[:-1])), self.parents[1].skipping(sequences)

    def as_matrices(self, planner: Planner, packed: bool) -> Iterator[Matrices]:
        (kraus, mask, *_), batch = self.own, self.batch
        start, inputs = planner.matrices(self.parents[0], True), planner.matrices(self.parents[1].skipping(mask), True)
        real = not (start.is_complex or inputs.is_complex or kraus.is_complex())
        first, news = [expand(ranked(x.entries, len(y) + 2), *y) for x, y in ((start, batch[:-1]), (inputs, batch))]
        found = emit(CHANNEL_SCAN, first, kraus if real else as_complex(kraus), news, mask and expand(mask, *batch))
        yield Matrices(found, "hermitian" if real else "packed")

    def pull_back(self, planner: Planner, operators: Link) -> Iterator[Slot]:
        """Use ⟨v|h_t|v⟩ = Σ_n ⟨v_n|ρ_{t−n}|v_n⟩ with v_n = K†ⁿ v. The whole batch shares the vectors v_n."""
        if not self.bounded or (rows := planner.rows(operators)) is None:
            return
        vectors, weights = measure.as_vectors(rows, *operators.batch)
        orbit = [unit(vectors.written_out().factors[0])]
        if not may_pay_to_pull_back(*[estimate(x) for x in (self.batch[-1], self.dim, orbit[0].shape[0])]):
            return
        length, (kraus, mask, counting, taken) = fixed(self.batch[-1]), self.own
        for _ in range(length):
            orbit.append(contract("gi,kij*->gj", orbit[-1], kraus))
        start, inputs = self.parents
        if mask is not None:
            inputs = Index(Expand(inputs, counting.unsqueeze(-1)), counting)
        form = planner.rows(inputs) or planner.matrices(inputs, False)

        def along(states: Link, lags: list[Slot]) -> tuple[Slot, Slot]:
            """The outcomes `[..., n, G]` for the normalised v_n of these lags, and their squared norms `[n, G]`."""
            pulled = concat([x.unsqueeze(0) for x in lags], -3)
            found = planner.read(states, Kets(pulled.flatten(0, 1), None, 1))
            return found.reshape(*found.shape[:-1], *pulled.shape[:2]), squared_norm(pulled)

        def before(steps: int) -> Link:
            cut = form.map(lambda x, own: x if x.shape[-own - 1] == 1 else narrow(x, -own - 1, 0, steps))
            return Form(cut, (*inputs.batch[:-1], steps), self.dim, inputs.kind)

        first = contract("...ng,ng->...ng", *along(start, orbit))  # the start's share after 0, 1, 2, ... steps
        for width in dict.fromkeys([-(-length // blocks) for blocks in _BLOCKS]):
            total = first
            for lag in range(0, length, width):
                found, scales = along(before(length - lag), orbit[lag : min(lag + width, length)])
                arrived = emit(DELAY, expand(found, *found.shape[:-3], length - lag), scales)
                total = add(total, narrow(arrived, -2, lag + 1, length + 1, pads=True))
            if mask is None:
                total = narrow(total, -2, 1, length)
            else:
                total = take(flat(ranked(total, len(self.batch) + 1), (*self.batch[:-1], length + 1)), taken)
            if weights is not None:
                total = contract(
                    "...gr,gr->...g", total.reshape(*total.shape[:-1], *operators.batch, weights.shape[-1]), weights
                )
            yield total
