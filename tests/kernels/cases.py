"""Each fused operation at any size, checked against the reference back end in double precision."""

from typing import NamedTuple

import torch

import qlayers as ql
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import TOLERANCE, assert_rows_close
from tests.contract.test_core import look_up
from tests.contract.test_edges import CASES

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FUNCTIONS = {name: case[0] for name, case in CASES.items()} | {"embedding": look_up(ql.ComplexEmbedding)}

# These take their records' operands, with those that have no batch axis first.
FUNCTIONS |= {
    "norms": lambda *xs: run(OPERATIONS["norms"], *xs),
    "measure_max": lambda gate, first, second, *xs: run(OPERATIONS["measure_max"], first, second, gate, *xs),
    "pool": lambda *xs: run(OPERATIONS["pool"], *xs, "trace", False),
    "pool_max": lambda *xs: run(OPERATIONS["pool_max"], *xs, "trace", False),
    "pool_segments": lambda *xs: run(OPERATIONS["pool_segments"], *xs, "trace", False),
}
MAXIMA = "measure_max", "pool_max"


class Inputs(NamedTuple):
    """Arguments in their order. Only those in the middle have a batch axis."""

    tables: list
    batched: list
    vectors: list

    def flat(self):
        return [*self.tables, *self.batched, *self.vectors]


def _ids(rows, *shape):
    return (torch.rand(shape, device=DEVICE) ** 4 * rows).long().clamp_max(rows - 1)  # a few are frequent


def _pooled(name, values, mask):
    """In `pool_max` the tokens are positions, each with two windows of eight. Segments have no batch axis to cut."""
    rows, shape = values.shape[0], (*mask.shape, 2, 8) if name == "pool_max" else mask.shape
    table, picks = [values, torch.rand(rows, device=DEVICE) + 1], _ids(rows, *shape)
    weights = torch.rand(shape, device=DEVICE) + 0.05
    if name == "pool_max":
        return Inputs(table, [picks, weights, mask], [])
    picks = torch.where(mask, picks, -1)
    if name == "pool":
        return Inputs(table, [picks, weights], [])
    offsets = _ids(mask.numel(), mask.shape[0]).sort().values
    return Inputs([*table, picks.flatten(), weights.flatten(), offsets - offsets[0]], [], [])


def make(name, batch, tokens, dim, rows, by_norm=False, mean=0.0):
    """`rows` counts operators or rows of tables, and in `pair`, `tokens` is the second dimension."""

    def normal(*shape, dtype=torch.complex64):
        return torch.randn(shape, dtype=dtype, device=DEVICE).add_(mean)

    if name == "measure_product":
        return Inputs([], [normal(batch, dim), normal(batch, tokens)], [normal(rows, dim * tokens)])
    if name in ("measure_matrix_projectors", "measure_matrix_matvec"):
        return Inputs([], [normal(batch, dim, dim)], [normal(rows, dim)])  # only the Hermitian part counts
    if name == "unit":
        return Inputs([], [normal(batch, tokens, dim)], [])
    mask = torch.rand(batch, tokens, device=DEVICE) < 0.8
    mask[:, :2] = True
    if name == "norms":
        return Inputs([], [normal(batch, tokens, dim), mask], [])
    if name == "measure_max":
        factors = [normal(batch, tokens, dim), normal(batch, tokens, 4)]
        return Inputs([normal(dim, 4)], [*factors, mask], [normal(rows, 4 * dim)])
    if name.startswith("pool"):
        return _pooled(name, normal(rows, dim, dtype=torch.float32), mask)
    weighing = ["norm" if by_norm else torch.rand(batch, tokens, device=DEVICE) + 0.05, mask]
    if name in ("embedding_bag", "embedding"):
        ids = _ids(rows, batch, tokens)
        tables = [normal(rows, dim, dtype=torch.float32) for _ in range(2)]
        return Inputs(tables, [ids, *weighing] if name == "embedding_bag" else [ids], [])
    if name in ("polar", "superpose"):
        waves = [normal(batch, tokens, dim, dtype=torch.float32) for _ in range(2)]
        return Inputs([], [*waves, *weighing] if name == "superpose" else waves, [])
    return Inputs([], [normal(batch, tokens, dim), *weighing], [] if name == "mixture_matrix" else [normal(rows, dim)])


def sample(name, weighting, sizes):
    """A record, its operands on the CPU and its options, for `tests.records.check`."""
    record = OPERATIONS[name]
    options = tuple(weighting if key == "weighting" else choices[0] for key, choices in record.options.items())
    return record, record.sample(sizes, options), options


def is_number(x):
    return torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())


def step(name, inputs, upstream, backend="triton"):
    """Return the output and every gradient. `upstream` makes the output's gradient from the output."""
    arguments = [x.detach().requires_grad_() if is_number(x) else x for x in inputs.flat()]
    with ql.use_backend(backend):
        output = FUNCTIONS[name](*arguments)
    return [
        output.detach(),
        *torch.autograd.grad(output, list(filter(is_number, arguments)), upstream(output), materialize_grads=True),
    ]


def _double(x):
    return x.to(torch.complex128 if x.is_complex() else torch.float64) if is_number(x) else x


def check(name, inputs, rows=slice(None), tolerance=TOLERANCE, scale=1.0):
    """Compare the given batch rows. The others get no upstream gradient, so shared operands can be compared whole."""
    chosen = []
    if name in MAXIMA and rows == slice(None):  # among many maxima, rounding would crown another winner somewhere
        rows = [0, -1]

    def upstream(output):
        gradient = torch.zeros_like(output)
        chosen.append(torch.randn_like(gradient[rows]) * scale)
        gradient[rows] = chosen[0]
        return gradient

    found = step(name, inputs, upstream)
    few = inputs._replace(batched=[x[rows] if torch.is_tensor(x) else x for x in inputs.batched])
    plain = step(name, few, lambda _: chosen[0], "reference")
    exact = step(name, Inputs(*(list(map(_double, x)) for x in few)), lambda _: _double(chosen[0]), "reference")
    has_batch = [True, *(group is inputs.batched for group in inputs for x in group if is_number(x))]
    for position, (ours, batched) in enumerate(zip(found, has_batch, strict=True)):
        label = f"{name}, {f'gradient {position - 1}' if position else 'output'}"
        assert_rows_close(ours[rows] if batched else ours, exact[position], plain[position], tolerance, label)
    return found
