"""Any fused operation at a chosen size, made from its record alone and held against its formula."""

import itertools

import torch

import qlayers
from qlayers.runtime.programs import run
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import agree

VARIANTS = [
    (name, options) for name, record in OPERATIONS.items() for options in itertools.product(*record.options.values())
]
DIFFERENTIABLE = [name for name, record in OPERATIONS.items() if record.invariant is None]


def make(name, batch, tokens, dim, rows, weighting=None, real=False, **options):
    """Return the record, its operands and its options. `rows` is G or V; a pair has factors of L and D entries."""
    record = OPERATIONS[name]
    axes = " ".join(operand.axes for operand in record.operands.values())
    sizes = {"tokens": tokens, "dim": dim, "first_dim": tokens, "second_dim": dim, "operators": rows, "columns": dim}
    sizes |= {
        "rows": rows + 1 + dim * ("matrix" in record.operands),
        "terms": tokens,
        "sites": tokens,
        "features": dim + 2 * (name == "shift"),
        "positions": 4,
        "windows": 2,
        "branches": 2,
        "symbols": 3,
        "other_tokens": rows // 2 + 1,
        "inner": rows // 3,
        "entries": batch * dim,
        "slots": tokens,
        "shared_slots": rows,
        "start_dim": dim,
    }
    if name == "apply_local_gate":  # a gate has the square of its subsystems' entries
        sizes |= {"first_dim": min(tokens, 1 + rows % 3), "second_dim": min(dim, 1 + dim % 4)}
    sizes["batch"] = batch * tokens if "tokens" not in axes and "mask" in record.operands else batch
    if "branches" in axes or "symbols" in axes:  # a scan's formula takes D³ for each token
        sizes |= {"batch": min(batch, 3), "tokens": min(tokens, 5)}
    options |= {"weighting": weighting} if weighting in record.options.get("weighting", ()) else {}
    values = tuple(options.get(key, choices[0]) for key, choices in record.options.items())
    sizes, values = record.fit(sizes, values)
    return record, record.sample(sizes, values, real_dtypes(record, values) if real else None), values


def real_dtypes(record, options):
    """The operands' dtypes with all of them real, or None if the operation takes no such."""
    usual = record.sample_dtypes(options)
    found = [dtype and dtype.to_real() for dtype in usual]
    takes = all(dtype is None or dtype in x.dtypes for dtype, x in zip(found, record.operands.values(), strict=True))
    return found if takes and found != usual else None


def joined(results):
    """Several results as one, with a row for each of the batch and a floor under −∞."""
    if torch.is_tensor(results):
        return results if results.is_complex() else results.masked_fill(results == -torch.inf, -99)
    return torch.cat(
        [(torch.stack([x.real, x.imag], -1) if x.is_complex() else x)[..., None].flatten(1) for x in results], 1
    ).clamp_min(-99)


def check(record, operands, options, layout=lambda x: x, **settings):
    def fused(*tensors):
        return joined(run(record, *(x if x is None else layout(x) for x in tensors), *options))

    def formula(*tensors):
        with qlayers.use_backend("reference"), torch.autocast("cpu", enabled=False):
            return joined(record.formula(*tensors, *options))

    return agree(fused, formula, *operands, **settings)


REAL = [name for name in DIFFERENTIABLE if real_dtypes(OPERATIONS[name], ())]
