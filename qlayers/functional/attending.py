"""Attention whose scores are overlaps of states."""

import numbers
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from qlayers.functional.comparing import overlap
from qlayers.ops.formulas import under_mask
from qlayers.ops.sequence.attention import ATTENTION, weights_of
from qlayers.planning import readers
from qlayers.planning.chain.link import POSITIVE, TRUE
from qlayers.planning.chain.pools import Mix
from qlayers.planning.chain.views import Index, NewAxes
from qlayers.planning.operations import einsum
from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.programs import run
from qlayers.runtime.tensors import broadcast, certain, expand, known, number, parts, real_dtype
from qlayers.states import DensityMatrix, State, links, pure
from qlayers.states.aliasing import Shared
from qlayers.states.arguments import as_density
from qlayers.states.base import in_precision_of
from qlayers.states.density_matrix import read, state_of


class Rule(NamedTuple):
    """How scores become weights. The tensors broadcast against the batch."""

    scale: Tensor  # [...]
    bias: Tensor | None  # [..., S], added to the scaled scores
    mask: Tensor | None  # [..., S]
    causal: bool

    def weights(self, scores: Tensor) -> Tensor:
        bias, mask = [None if x is None else x.unsqueeze(-2) for x in (self.bias, self.mask)]
        return weights_of(scores, self.scale, bias, mask, self.causal)


def overlaps_of_kets(query: Tensor, key: Tensor) -> Tensor:
    """`[..., L, S]`, stored."""
    return readers.overlap(
        NewAxes(links.kets_link(query), (query.ndim - 1,)), NewAxes(links.kets_link(key), (key.ndim - 2,))
    )


def weighted_sum(weights: Tensor, value: Tensor) -> Tensor:
    return einsum("...ls,...se->...le", weights, value)


def attend(query: Tensor, key: Tensor, value: Tensor, rule: Rule, score: str = "overlap") -> Tensor:
    """The fused operation, on operands that broadcast."""
    tensors = [(key, 2), (value, 2), (rule.scale, 0), (rule.bias, 1), (rule.mask, 1)]
    theirs = broadcast("key and value", *[x.shape[: x.ndim - own] for x, own in tensors if x is not None])
    batch = broadcast("query and key", query.shape[:-2], theirs)
    theirs = (*[1] * (len(batch) - len(theirs)), *theirs)
    # Queries that share all else are one long sequence, so that their keys are not copied for each.
    shared = [axis for axis, size in enumerate(theirs) if certain(size == 1) and not certain(batch[axis] == 1)]
    if rule.causal or not shared:
        others = [x if x is None else _expanded(x, batch, own) for x, own in tensors]
        return run(ATTENTION, _expanded(query, batch, 2), *others, score, rule.causal)
    places = list(range(len(batch) - len(shared), len(batch)))
    query = _expanded(query, batch, 2).movedim(shared, places)
    others = [x if x is None else _expanded(x, theirs, own).squeeze(shared) for x, own in tensors]
    found = run(ATTENTION, query.flatten(places[0], -2), *others, score, False)
    return found.unflatten(-2, query.shape[places[0] : -1]).movedim(places, shared)


def _expanded(tensor: Tensor, batch: tuple[int, ...], own: int) -> Tensor:
    """Even an `expand` that changes nothing is a step of both passes."""
    whole = tensor.ndim - own == len(batch) and all([certain(tensor.shape[i] == size) for i, size in enumerate(batch)])
    return tensor if whole else expand(tensor, batch, own)


def _checked_states(name: str, state: object, length: str) -> State:
    if not isinstance(state, DensityMatrix):
        return pure.as_pure(name, state, f"[..., {length}, D]", 2)
    if not state._intact().batch_shape:
        raise ValueError(
            f"{name} must have the shape [..., {length}, D, D], got {list(state.shape)}; join several with stack"
        )
    return state


def _checked_scale(scale: Any, owner: Tensor) -> Tensor:
    dtype = real_dtype(owner)
    if isinstance(scale, Tensor):
        if checks.tensor("scale", scale).is_complex():
            raise TypeError(f"scale must be real, got {scale.dtype}")
        if scale.ndim == 1 and certain(scale.shape[0] == 1):
            scale = scale.squeeze(0)
        if scale.ndim > 0:
            checks.same_device("scale", scale, "query", owner)
        # A copy of one number to a GPU need not wait for it.
        return scale.to(owner.device, dtype, non_blocking=scale.is_cpu)
    if isinstance(scale, bool) or not isinstance(scale, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
        raise TypeError(f"scale must be a real number or a tensor over the batch axes, got {type(scale).__name__}")
    return number(scale, owner)


def _checked_mask(
    mask: object, batch: tuple[int, ...], keys: torch.Size, values: torch.Size, owner: Tensor
) -> Tensor | None:
    """The mask over the batch axes of the keys and values, and over those of the queries only where it varies."""
    if mask is None:
        return None
    if isinstance(mask, Tensor) and not mask.is_nested and mask.ndim == len(keys) <= len(batch):  # it follows the keys
        mask = mask[(None,) * (len(batch) + 1 - mask.ndim)]
    checked = checks.mask(mask, checks.widened((*batch, keys[-1]), mask), owner)
    assert checked is not None and isinstance(mask, Tensor)
    own = broadcast("key, value and mask", mask.shape, keys, values, [1] * checked.ndim)
    return checked[tuple([slice(1 if certain(size == 1) else None) for size in own])]


def _cleared(state: State, mask: Tensor | None) -> DensityMatrix:
    """The state with zeros under the mask, where it may have held NaN."""
    rho = as_density("key", state)
    if mask is None:
        return rho
    shared: Shared = []
    link = rho._chain
    counts = mask.sum_to_size(link.batch) != 0  # in any of the sequences that share a token
    return state_of(Index(rho._parent(shared), torch.where(counts, links.numbering(link), -1)), shared)


def _as_kets(state: State, mask: Tensor | None) -> Tensor:
    """The kernels leave masked kets unread, so only a state that must first be written out is cleared."""
    if isinstance(state, Tensor):
        return state
    kets, weights = read(readers.terms, _cleared(state, mask), True)
    return (kets * weights.unsqueeze(-1)).squeeze(-2)


def _is_pure(state: State) -> bool:
    if not isinstance(state, DensityMatrix):
        return True
    return state.num_kets is not None and certain(state.num_kets == 1) and state._chain.kind == TRUE


def _packed(rho: DensityMatrix) -> Tensor:
    return read(readers.matrices, rho, "packed").flatten(-2)


def _has_few_kets(rho: DensityMatrix, sigma: DensityMatrix) -> bool:
    """Whether the products of their kets take both less time and less memory than their matrices."""
    if rho.num_kets is None or sigma.num_kets is None:
        return False
    pairs, dim, ours, theirs = rho.num_kets * sigma.num_kets, rho._dim, rho.batch_shape[-1], sigma.batch_shape[-1]
    return known(4 * pairs < dim) and known(2 * pairs * ours * theirs < (ours + theirs) * dim * dim)


def _weights(query: State, key: State, rule: Rule) -> Tensor:
    return rule.weights(overlap(as_density("query", query)[..., None], _cleared(key, rule.mask)[..., None, :]))


def _attend_states(query: State, key: State, value: Tensor, rule: Rule) -> Tensor:
    if _is_pure(query) and _is_pure(key):
        ours, theirs = _as_kets(query, None), _as_kets(key, rule.mask)
        if ours.is_complex() != theirs.is_complex():
            ours, theirs = pure.as_complex(ours), pure.as_complex(theirs)
        return attend(ours, theirs, value, rule)
    rho, sigma = as_density("query", query), as_density("key", key)
    if _has_few_kets(rho, sigma):
        return weighted_sum(_weights(rho, sigma, rule), under_mask(value, rule.mask))
    ours = _packed(rho)
    # What is a query too cannot be kept out of the result by a mask on the keys.
    theirs = ours if key is query else _packed(_cleared(sigma, rule.mask))
    return attend(ours, theirs, value, rule, "dot")


def _mixtures(query: State, key: State, value: DensityMatrix, rule: Rule) -> DensityMatrix:
    """Whichever is smaller is stored: a matrix for each query, or its weights."""
    dim, count = value._dim, value.batch_shape[-1]
    value = _cleared(value, rule.mask)
    if known(dim * dim <= 2 * count):
        packed = _attend_states(query, key, _packed(value), rule).unflatten(-1, (dim, dim))
        return DensityMatrix(links.from_matrices(packed, value._chain, min(value._chain.kind, POSITIVE)))
    weights, own = _weights(query, key, rule), len(value.batch_shape) - 1
    added = max(weights.ndim - 2 - own, 0)
    shared: Shared = []
    tokens = NewAxes(value._parent(shared), (*range(added), added + own))
    return state_of(Mix(tokens, weights[(None,) * (added + own + 2 - weights.ndim)], None, "given", POSITIVE), shared)


@overload
def attention(
    query: State, key: State, value: Tensor, mask: Tensor | None = None, *, scale: float | Tensor, causal: bool = False
) -> Tensor: ...
@overload
def attention(
    query: State,
    key: State,
    value: DensityMatrix,
    mask: Tensor | None = None,
    *,
    scale: float | Tensor,
    causal: bool = False,
) -> DensityMatrix: ...
@entry
def attention(
    query: State,
    key: State,
    value: Tensor | DensityMatrix,
    mask: Tensor | None = None,
    *,
    scale: float | Tensor,
    causal: bool = False,
) -> Tensor | DensityMatrix:
    """Take Σ_j softmax_j(scale · tr ρ_i σ_j) value_j for each query ρ_i, in memory that is linear in L and S.

    Args:
        query: pure states `[..., L, D]` or a `DensityMatrix` `[..., L, D, D]`.
        key: likewise, S of them. A zero state scores zero, and counts unless it is masked.
        value: real or complex `[..., S, E]`, or a `DensityMatrix` `[..., S, E, E]`. All batch axes broadcast.
        mask: bool or integer `[..., S]` or `[S]`, nonzero where a key counts.
        scale: a number, or a tensor that broadcasts against the batch axes and may be learned. Overlaps of random kets
            are about 1 / D, so D is a fair start.
        causal: whether query i sees only the keys up to i.

    Returns:
        `[..., L, E]` in the value's dtype, or a `DensityMatrix` `[..., L, E, E]`; zero where no key counts.

    Example:
        >>> keys, values = torch.tensor([[1, 0], [0, 1j], [1, 1]]), torch.tensor([[1.0], [2.0], [9.0]])
        >>> attention(keys, keys, values, torch.tensor([1, 1, 0]), scale=50)
        tensor([[1.0000],
                [2.0000],
                [1.5000]])
    """
    same = key is query
    query = _checked_states("query", query, "L")
    key = query if same else _checked_states("key", key, "S")
    if isinstance(value, DensityMatrix):
        _checked_states("value", value, "S")
    elif isinstance(value, Tensor):
        checks.numbers("value", value, "[..., S, E]", 2)
    else:
        raise TypeError(
            f"value must be a tensor or a DensityMatrix, got {type(value).__name__}; "
            "wrap pure states with DensityMatrix.from_state to mix them"
        )
    owner, keys, values = pure.held(query), pure.batch_of(key), pure.batch_of(value)
    checks.compatible("key", pure.held(key), "query", owner)
    checks.compatible("value", pure.held(value), "query", owner)
    if pure.dim_of(query) != pure.dim_of(key):
        raise ValueError(
            f"query has the dimension {query.shape[-1]} but key has {key.shape[-1]}; both must be states of one space"
        )
    if keys[-1] != values[-1]:
        raise ValueError(f"value must have one entry for each of the {keys[-1]} keys, got {values[-1]}")
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, got {type(causal).__name__}")
    batch = broadcast("query, key and value", pure.batch_of(query)[:-1], keys[:-1], values[:-1])
    rule = Rule(_checked_scale(scale, owner), None, _checked_mask(mask, batch, keys, values, owner), causal)
    if rule.scale.ndim > len(batch):
        raise ValueError(
            f"scale must broadcast against the batch axes {list(batch)}, got {list(rule.scale.shape)}; "
            "give it no axes for the queries and keys"
        )
    broadcast("scale and the states", rule.scale.shape, batch)
    if isinstance(value, DensityMatrix):
        return _mixtures(query, key, value, rule)
    if not value.is_complex():
        return _attend_states(query, key, in_precision_of(owner, value), rule).to(value.dtype)
    found = _attend_states(query, key, parts(pure.as_complex(value)).flatten(-2), rule)
    return torch.complex(*found.unflatten(-1, (value.shape[-1], 2)).unbind(-1))
