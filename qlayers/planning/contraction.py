"""Einstein sums of slots. Each becomes one `einsum` stage, or a `matmul` with the fewest copies around it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from qlayers.ops.linalg.matmul import MATMUL
from qlayers.ops.tensor.einsum import EINSUM, LETTERS
from qlayers.planning.cost_model import cheapest
from qlayers.runtime.record import name_of
from qlayers.runtime.sizes import estimate
from qlayers.runtime.stages import Slot, emit

_BATCH_LABELS = 0x4E00  # the first of the characters that stand for the axes of "..."
_PARTS = "#"  # the label of the real and the imaginary part
_SHORT_SUM = 2  # terms, which a matrix product does not repay
_MANY, _TINY = 32, 256  # products in a batch, and multiply-adds in each


def labels(count: int, first: int = 0) -> str:
    """Labels that no written equation uses, for a number of axes that is known only when planning."""
    return "".join([chr(0x100 + first + position) for position in range(count)])


class _Term(NamedTuple):
    slot: Slot
    labels: str  # of its axes that are not of size one
    conjugated: bool


def contract(
    equation: str,
    first: Slot,
    second: Slot | None = None,
    *,
    dtype: torch.dtype | None = None,
    scale: float = 1.0,
    sizes: Mapping[str, Any] | None = None,
) -> Slot:
    """Like `torch.einsum`, with the additions of the `einsum` record. Axes of size one broadcast.

    Args:
        dtype: of the result. By default it is complex if an operand is.
        sizes: of the labels that only the result has, or along which it is to be broadcast.
    """
    known, key = first.block.draft.known, (equation, first, second, dtype, scale, *(sizes or {}).items())
    if key not in known:
        known[key] = _contracted(equation, first, second, dtype, scale, sizes or {})
    return known[key]


def _contracted(
    equation: str, first: Slot, second: Slot | None, dtype: torch.dtype | None, scale: float, sizes: Mapping[str, Any]
) -> Slot:
    *written, result = equation.replace("->", ",").split(",")
    slots = [first] if second is None else [first, second]
    counts = [slot.ndim - len(term.rstrip("*").replace("...", "")) for term, slot in zip(written, slots, strict=True)]
    batch = "".join([chr(_BATCH_LABELS + axis) for axis in range(max(counts))])
    known, terms = {label: size for label, size in sizes.items() if size != 1}, []
    for term, slot, count in zip(written, slots, counts, strict=True):
        axes = list(zip(term.rstrip("*").replace("...", batch[len(batch) - count :]), slot.shape, strict=True))
        known = {label: size for label, size in axes if size != 1} | known
        own = "".join([label for label, size in axes if size != 1])
        terms.append(_seen_through(_Term(slot, own, term.endswith("*") and slot.is_complex())))
    result = result.replace("...", batch)
    shape = [known.get(label, 1) for label in result]
    result = "".join([label for label in result if label in known])
    dtype = dtype or slots[slots[-1].is_complex() and -1].dtype
    if len(terms) == 2 and not dtype.is_complex:
        terms, known = _on_parts(terms, result, known)
    if not (len(terms) == 2 and scale == 1 and _is_a_product(terms, result, known)):
        return _looped(terms, result, known, dtype, scale).reshape(*shape)
    ways = [_multiplied(terms, result, known, dtype)]
    if _is_many_tiny_products(terms, result, known):
        ways.append(_looped(terms, result, known, dtype, scale))
    if terms[0].slot.is_complex() != terms[1].slot.is_complex():
        # One real product for each part that is wanted, in the place of the three that make a complex one.
        real, other = sorted(terms, key=lambda term: term.slot.is_complex())
        wanted, axis = _looped([other], other.labels, known, dtype, 1).flatten(), _PARTS * dtype.is_complex
        parts = _Term(wanted.as_real(), other.labels + axis, False)
        ways.append(_multiplied([real, parts], result + axis, known | {_PARTS: 2}, dtype.to_real()))
    return cheapest(ways).view(dtype, *shape)


def _seen_through(term: _Term) -> _Term:
    """Any operand can be read conjugated, so a stage that only conjugates is skipped."""
    slot, stage = term.slot, term.slot.block.stage
    if stage is None or stage.operation is not EINSUM or stage.options[0] != "a*->a" or stage.options[2] != 1:
        return term
    source = stage.reads["first"]
    if source is None or not source.dtype == slot.dtype == slot.block.dtype:
        return term
    return _Term(source.reshape(*slot.shape)._replace(needs_grad=slot.needs_grad), term.labels, not term.conjugated)


def _on_parts(terms: list[_Term], result: str, sizes: dict[str, Any]) -> tuple[list[_Term], dict[str, Any]]:
    """Re Σ x conj(y) is a real dot product of the parts, with half the work."""
    first, second = terms
    last = first.labels[-1:]
    if not (first.slot.is_complex() and second.slot.is_complex() and first.conjugated != second.conjugated):
        return terms, sizes
    if not (
        last and last not in result and second.labels.endswith(last) and (first.labels + second.labels).count(last) == 2
    ):
        return terms, sizes
    return [_Term(x.slot.flatten().as_real(), x.labels, False) for x in terms], sizes | {last: 2 * sizes[last]}


def _looped(terms: list[_Term], result: str, sizes: Mapping[str, Any], dtype: torch.dtype, scale: float) -> Slot:
    first = terms[0]
    if len(terms) == 1 and first.labels == result and not first.conjugated and (dtype, scale) == (first.slot.dtype, 1):
        return first.slot
    # Labels that are neighbours wherever they occur become one.
    words, sizes = [*[term.labels for term in terms], result], dict(sizes)
    for label in dict.fromkeys("".join(words)):
        while after := {word[at + 1 : at + 2] for word in words for at, x in enumerate(word) if x == label}:
            following = after.pop()
            if after or following in ("", label) or "".join(words).count(following) != "".join(words).count(label):
                break
            words, sizes[label] = [word.replace(following, "") for word in words], sizes[label] * sizes[following]
    used = list(dict.fromkeys("".join(words)))
    renaming = str.maketrans("".join(used), LETTERS[: len(used)])
    operands: list[Any] = [x.slot.reshape(*[sizes[y] for y in word]) for x, word in zip(terms, words, strict=False)]
    left = ",".join([word + "*" * term.conjugated for term, word in zip(terms, words, strict=False)])
    options = f"{left}->{words[-1]}".translate(renaming), tuple([sizes[label] for label in used]), float(scale)
    return emit(EINSUM, operands[0], operands[1] if len(terms) == 2 else None, *options, name_of(dtype))


def _count(word: str, sizes: Mapping[str, Any]) -> int:
    return math.prod([estimate(sizes[label]) for label in word])


def _is_a_product(terms: list[_Term], result: str, sizes: Mapping[str, Any]) -> bool:
    first, second = [term.labels for term in terms]
    summed = "".join([label for label in first if label not in result])
    if any([len(set(word)) < len(word) for word in (first, second, result)]) or set(result) - set(first + second):
        return False
    if set(summed) != set(second) - set(result) or _count(summed, sizes) <= _SHORT_SUM:
        return False
    return bool(set(first) - set(second)) and bool(set(second) - set(first))


def _is_many_tiny_products(terms: list[_Term], result: str, sizes: Mapping[str, Any]) -> bool:
    """Then `einsum` works several of them at once, where `matmul` would fill no vector or tile with each."""
    first, second = [term.labels for term in terms]
    batch = result
    while not (first.startswith(batch) and second.startswith(batch)):
        batch = batch[:-1]
    own = "".join(set(first + second) - set(batch))
    return _count(batch, sizes) >= _MANY and _count(own, sizes) <= _TINY


def _groupings(first: str, second: str, result: str) -> Iterator[dict[str, str]]:
    """Ways to read the labels as those of `matmul`'s batch, rows, columns and sum."""
    common = "".join([label for label in result if label in first and label in second])
    # Leading axes that only one operand has may count as the batch, which the other then shares.
    leads = [result[:count] for count in range(len(result)) if not set(result[:count]) & set(first)]
    sums = dict.fromkeys(["".join([x for x in word if x not in result]) for word in (first, second)])
    for batch in [common] if common else leads:
        own = [[x for x in word if x in result and x not in batch] for word in (first, second)]
        orders = dict.fromkeys([tuple(map("".join, own)), tuple(["".join(sorted(x, key=result.index)) for x in own])])
        for (rows, columns), summed in itertools.product(orders, sums):
            yield {"a": batch, "b": rows, "c": columns, "d": summed}


def _multiplied(terms: list[_Term], result: str, sizes: Mapping[str, Any], dtype: torch.dtype) -> Slot:
    def layout(word: str, groups: dict[str, str], letters: str, may_turn: bool = True) -> tuple[str, bool]:
        """The term of `matmul` under which the labels of a word are read, and whether they must be copied for that."""
        lead = "a" * (bool(groups["a"]) and set(groups["a"]) <= set(word))
        pairs = (letters, letters[::-1])[: 1 + may_turn]
        options = [lead + pair for pair in pairs] + [pair[0] + lead + pair[1] for pair in pairs]
        fitting = [option for option in options if "".join(map(groups.__getitem__, option)) == word]
        return (fitting or options)[0], not fitting

    def copied(way: tuple[list[_Term], dict[str, str]]) -> int:
        pair, groups = way
        words = [x.labels for x, y in zip(pair, ("bd", "cd"), strict=True) if layout(x.labels, groups, y)[1]]
        words += [result] * layout(result, groups, "bc", False)[1]
        batch = groups["a"]
        repeated = [batch + x.labels for x in pair if not set(batch) <= set(x.labels)]  # its gradient is summed
        return sum([2 * _count(word, sizes) for word in words] + [_count(word, sizes) for word in repeated])

    ways = [(pair, way) for pair in (terms, terms[::-1]) for way in _groupings(pair[0].labels, pair[1].labels, result)]
    pair, groups = min(ways, key=copied)
    lengths = {letter: math.prod([sizes[label] for label in word]) for letter, word in groups.items()}
    operands, words = [], []
    for term, letters in zip(pair, ("bd", "cd"), strict=True):
        word = layout(term.labels, groups, letters)[0]
        order = "".join(map(groups.__getitem__, word))
        slot = _looped([term._replace(conjugated=False)], order, sizes, term.slot.dtype, 1)
        operands.append(slot.reshape(*map(lengths.__getitem__, word)))
        words.append(word + "*" * term.conjugated)
    word = "bac" if layout(result, groups, "bc", False)[0] == "bac" else "abc"
    found = emit(MATMUL, *operands, f"{','.join(words)}->{word}", tuple(lengths.values()), name_of(dtype))
    return _looped([_Term(found, "".join(map(groups.__getitem__, word)), False)], result, sizes, dtype, 1)
