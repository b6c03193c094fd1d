"""Any fused operation at a chosen size, made from its record alone and held against its formula."""

import itertools

import torch

import qlayers
from qlayers.runtime.autograd import run
from qlayers.runtime.library import OPERATIONS
from tests.contract.harness import agree

VARIANTS = [
    (name, options) for name, record in OPERATIONS.items() for options in itertools.product(*record.options.values())
]
DIFFERENTIABLE = [name for name, record in OPERATIONS.items() if record.invariant is None]


def make(name, batch, tokens, dim, rows, weighting=None, **options):
    """Return the record, its operands and its options. `rows` is G or V; a pair has factors of L and D entries."""
    record = OPERATIONS[name]
    axes = " ".join(operand.axes for operand in record.operands.values())
    sizes = {"tokens": tokens, "dim": dim, "first_dim": tokens, "second_dim": dim, "operators": rows, "columns": dim}
    sizes |= {
        "rows": rows + 1 + dim * ("matrix" in record.operands),
        "terms": tokens,
        "features": dim,
        "positions": 4,
        "windows": 2,
        "branches": 2,
        "symbols": 3,
        "other_tokens": rows // 2 + 1,
        "inner": rows // 3,
        "slots": tokens,
        "shared_slots": rows,
        "start_dim": dim,
    }
    if name == "apply_local_gate":  # a gate has the square of its subsystems' entries
        sizes |= {"first_dim": min(tokens, 1 + rows % 3), "second_dim": min(dim, 1 + dim % 4)}
    sizes["batch"] = batch * tokens if "tokens" not in axes and "mask" in record.operands else batch
    if "branches" in axes:  # a scan's formula takes D³ for each token
        sizes |= {"batch": min(batch, 3), "tokens": min(tokens, 5)}
    options |= {"weighting": weighting} if weighting in record.options.get("weighting", ()) else {}
    values = tuple(options.get(key, choices[0]) for key, choices in record.options.items())
    sizes, values = record.fit(sizes, values)
    return record, record.sample(sizes, record.sample_dtypes(values)), values


def joined(results):
    """Several results as one, with a row for each of the batch and a floor under −∞."""
    return results if torch.is_tensor(results) else torch.cat([x.flatten(1) for x in results], 1).clamp_min(-99)


def check(record, operands, options, layout=lambda x: x, **settings):
    def fused(*tensors):
        return joined(run(record, *(x if x is None else layout(x) for x in tensors), *options))

    def formula(*tensors):
        with qlayers.use_backend("reference"), torch.autocast("cpu", enabled=False):
            return joined(record.formula(*tensors, *options))

    return agree(fused, formula, *operands, **settings)
