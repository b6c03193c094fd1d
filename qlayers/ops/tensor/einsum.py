"""A product of one or two tensors, summed over some axes: every transposition, broadcast, scaling and dot product.

The equation is as for `torch.einsum`, with these additions. A star after a term conjugates it. A letter that only
the result has is a broadcast, and one that the result repeats fills a diagonal. `sizes` gives each letter's size, from
"a" on. A real `dtype` takes the real part. For bool a sum is `any`. Matrix products are `matmul`'s job.
"""

import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.runtime.record import FREE, Buffer, Operand, Operation, name_of, register
from qlayers.runtime.stages import Slot, emit

LETTERS = string.ascii_letters


def terms_of(equation: str) -> list[str]:
    """Those of the operands, with their stars, and last that of the result."""
    return equation.replace("->", ",").split(",")


def shapes(equation: str, sizes: Sequence[Any], *_: Any) -> dict[str, tuple[Any, ...]]:
    *operands, result = [tuple([sizes[LETTERS.index(x)] for x in term.rstrip("*")]) for term in terms_of(equation)]
    return {"first": operands[0], "second": operands[-1], "result": result}


def _arranged(tensor: Tensor, term: str, order: str) -> Tensor:
    """A view with one axis for each letter of `order`, of size one where the term lacks the letter."""
    letters = list(term.rstrip("*"))
    while repeated := [x for x in letters if letters.count(x) > 1]:
        first = letters.index(repeated[0])
        second = letters.index(repeated[0], first + 1)
        tensor = tensor.diagonal(0, first, second)
        letters.append(letters.pop(second))
        del letters[first]
    if (present := [x for x in order if x in letters]) != letters:
        tensor = tensor.permute([letters.index(x) for x in present])
    if len(letters) < len(order):
        tensor = tensor[tuple([slice(None) if x in letters else None for x in order])]
    return tensor.conj() if term.endswith("*") else tensor


def einsum(
    first: Tensor, second: Tensor | None, equation: str, sizes: Sequence[int], scale: float, dtype: str
) -> Tensor:
    *terms, result = terms_of(equation)
    kept = "".join(dict.fromkeys(result))
    order, target = "".join(dict.fromkeys(kept + "".join(terms).replace("*", ""))), getattr(torch, dtype)
    start = found = _arranged(first, terms[0], order)
    if second is not None:
        found = found * _arranged(second, terms[1], order)
    if summed := list(range(len(kept), len(order))):
        found = found.sum(summed)
    if found.is_complex() != target.is_complex:
        found = found.real if found.is_complex() else torch.complex(found, torch.zeros_like(found))
    if scale != 1:
        found = found * scale
    if found.dtype != target:
        found = found.to(target)
    shape = shapes(equation, sizes)["result"]
    if len(kept) < len(result):
        whole = found.new_zeros(shape)
        _arranged(whole, result, kept).copy_(found)
        return whole
    if any([x not in "".join(terms) for x in kept]):
        return found.expand(shape).contiguous()
    fresh = found is not start and (second is not None or bool(summed) or scale != 1 or not first.is_complex())
    return found if fresh else found.resolve_conj().clone(memory_format=torch.contiguous_format)


def _starred(term: str, star: bool) -> str:
    return term.rstrip("*") + "*" * star


def gradient_equation(equation: str, position: int) -> str:
    """The equation that gives one operand's gradient, from the result's gradient and the other operand."""
    *terms, result = terms_of(equation)
    own = terms.pop(position)
    conjugated = own.endswith("*")
    others = [_starred(term, term.endswith("*") == conjugated) for term in terms]
    return f"{','.join([_starred(result, conjugated), *others])}->{own.rstrip('*')}"


def _adjoint(call: Call) -> list[Slot | None]:
    def gradient(position: int, own: Slot, other: Slot | None, scale: float) -> Slot:
        equation = gradient_equation(call.equation, position)
        return emit(EINSUM, call.result_gradient, other, equation, call.sizes, scale, name_of(own.dtype))

    if call.first == call.second and all(call.needed) and _is_a_square(call.equation, call.first, call.result_gradient):
        return [gradient(0, call.first, call.second, 2 * call.scale), None]
    first = gradient(0, call.first, call.second, call.scale)
    return [first, call.second and gradient(1, call.second, call.first, call.scale)]


def _is_a_square(equation: str, operand: Slot, result: Slot) -> bool:
    """Whether it sums squared moduli, so that both factors have the same gradient."""
    first, second, _ = terms_of(equation)
    conjugates = first.endswith("*") != second.endswith("*") or not operand.is_complex()
    return first.rstrip("*") == second.rstrip("*") and conjugates and not result.is_complex()


_NUMBERS = (torch.complex64, torch.float32)
EINSUM = register(
    Operation(
        "einsum",
        einsum,
        operands={
            "first": Operand(FREE, (*_NUMBERS, torch.bool, torch.int64)),
            "second": Operand(FREE, _NUMBERS, optional=True),
        },
        options={
            "equation": ("abc,ac*->ab", "ab*,cb->bca", "abcb,c->caa", "ab,ab->", "b,a->acb"),
            "sizes": ((3, 19, 10),),
            "scale": (-0.5,),
            "dtype": ("complex64", "float32"),
        },
        results={"result": Buffer(FREE, "dtype")},
        shapes=shapes,
        adjoint=_adjoint,
        follows_precision=False,
    )
)
