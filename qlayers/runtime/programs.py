"""How the rest of the library runs things: `planned` for a program of several stages, and `run` for one operation."""

import functools
from collections.abc import Callable
from typing import Any

from qlayers import _torch
from qlayers.runtime import dispatch, torch_ops
from qlayers.runtime.executor import LENIENT, STRICT, bound_for, flattened, run_eagerly
from qlayers.runtime.plans import PROGRAMS, Plan, Program
from qlayers.runtime.record import Operation


def execute(program: str, *given: Any) -> Any:
    """Run a program's cached plan, or show it to whatever traces the call. Several outputs come as a tuple."""
    arguments, operands = flattened(given)
    found, wanted = None, dispatch.choice.forced
    if not _torch.is_watched():
        found = run_eagerly(program, arguments, operands, None, wanted)
    if found is None:
        found = torch_ops.trace(program, arguments, operands, wanted)
    return found[0] if len(found) == 1 else tuple(found)


def planned(function: Callable[..., Any], strict: bool = False, name: str | None = None) -> functools.partial[Any]:
    """Turn a function of slots into one of tensors.

    Its arguments are tensors, trees of them, and constants: None, numbers, texts and tuples of those.
    """
    program = f"{function.__module__.rpartition('.')[2]}.{name or function.__name__}"
    PROGRAMS[program] = Program(function, strict)
    return functools.partial(execute, program)


def plan_of(program: functools.partial[Any], *given: Any) -> Plan | None:
    """The plan that an eager call would run."""
    bound, _ = bound_for(program.args[0], *flattened(given), None, dispatch.forced())
    return None if bound is None else bound.plan


def run(operation: Operation, *arguments: Any) -> Any:
    """Run one operation on its operands and then its options."""
    return execute(LENIENT if operation.takes_double else STRICT, operation.name, *arguments)


def run_in_any_precision(operation: Operation, *arguments: Any) -> Any:
    """`run` for a step that some functions take in double precision, also while a float32 back end is forced."""
    return execute(LENIENT, operation.name, *arguments)
