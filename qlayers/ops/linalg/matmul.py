"""A batch of matrix products, of operands that may be transposed, conjugated, real or shared by the batch.

It is written as an `einsum`, with "a" for the batch, "b" for the rows, "c" for the columns and "d" for the sum. The
result is "abc" or "bac". The first operand has "b" and "d" in either order, and the second has "c" and "d". Unless it
is shared, each also has "a", in its first or second place.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers.backends import Call
from qlayers.ops import operands
from qlayers.ops.tensor.einsum import EINSUM, gradient_equation, shapes, terms_of
from qlayers.runtime.record import FREE, Buffer, Operand, Operation, Work, name_of, register
from qlayers.runtime.stages import Slot, emit


def _complex(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() else torch.complex(tensor, torch.zeros_like(tensor))


def as_matrices(tensor: Tensor, term: str, letters: str) -> Tensor:
    """A view with the batch first, if the term has one, and then these two letters."""
    order = [term.index(letter) for letter in "a" + letters if letter in term]
    tensor = tensor if order == sorted(order) else tensor.permute(order)
    return tensor.conj() if term.endswith("*") else tensor


def matmul(first: Tensor, second: Tensor, equation: str, sizes: Sequence[int], dtype: str) -> Tensor:
    terms = terms_of(equation)
    factors = [as_matrices(first, terms[0], "bd"), as_matrices(second, terms[1], "dc")]
    if first.is_complex() != second.is_complex():
        factors = [_complex(x) if dtype.startswith("complex") else x.real for x in factors]
    found = factors[0] @ factors[1]
    found = found if found.ndim == 3 else found.unsqueeze(0)
    found = found if terms[2] == "abc" else found.transpose(0, 1).contiguous()
    return _complex(found) if dtype.startswith("complex") else found.real


def _gradient(call: Call, position: int, own: Slot, other: Slot) -> Slot:
    *terms, result = terms_of(gradient_equation(call.equation, position))
    rows, columns = [letter for letter in result if letter != "a"]
    (summed,) = set("bcd") - {rows, columns}
    renaming = str.maketrans(rows + columns + summed, "bcd")
    factors = [
        (term.translate(renaming), slot) for term, slot in zip(terms, (call.result_gradient, other), strict=True)
    ]
    (first_term, first), (second_term, second) = factors if "b" in factors[0][0] else factors[::-1]
    sizes = tuple([call.sizes["abcd".index(letter)] for letter in "a" + rows + columns + summed])
    equation = f"{first_term},{second_term}->{'bac' if result[1] == 'a' else 'abc'}"
    found = emit(MATMUL, first, second, equation, sizes, name_of(own.dtype))
    if "a" in result or sizes[0] == 1:
        return found
    return emit(EINSUM, found.flatten(1), None, "ab->b", (sizes[0], sizes[1] * sizes[2]), 1.0, name_of(own.dtype))


def _adjoint(call: Call) -> list[Any]:
    return [_gradient(call, 0, call.first, call.second), _gradient(call, 1, call.second, call.first)]


def work(a: int, b: int, c: int, d: int, real: bool = False) -> Work:
    parts = 1 if real else 2
    return Work((2 * parts - 1) * a * b * operands.padded(c) * d, a * parts * (d * (b + c) + b * c), 0, a)


MATMUL = register(
    Operation(
        "matmul",
        matmul,
        operands={"first": Operand(FREE, operands.KETS), "second": Operand(FREE, operands.KETS)},
        options={
            "equation": ("abd,adc->abc", "db*,acd->abc", "adb,cd*->abc", "bad,dac*->bac"),
            "sizes": ((3, 5, 19, 7),),
            "dtype": ("complex64", "float32"),
        },
        results={"result": Buffer(FREE, "dtype")},
        shapes=shapes,
        adjoint=_adjoint,
        work=work,
        follows_precision=False,
    )
)
