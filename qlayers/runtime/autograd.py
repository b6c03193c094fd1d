"""Route each operation to the cheapest wrapper that is right for the way torch is running."""

from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers._torch_workarounds import install_workarounds
from qlayers.backends import KernelFailure
from qlayers.runtime import dispatch, explain, jobs, library, passes, plan
from qlayers.runtime.passes import Job
from qlayers.runtime.precision import Precision, autocast_dtype, precision
from qlayers.runtime.record import DOUBLE, Algebras, Operation
from qlayers.runtime.tensors import ORDINARY


class FusedOperation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, *tensors: Tensor | None) -> Any:
        ctx.job, values = job, passes.forward(job, tensors)
        ctx.save_for_backward(*tensors, *[values[name] for name in job.operation.saved])
        return job.operation.pick_results(values)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        job, held, needed = ctx.job, ctx.saved_tensors, ctx.needs_input_grad[1:]
        tensors, saved = held[: len(needed)], held[len(needed) :]
        if not library.needs_formula_backward(upstream) and all([type(x) in ORDINARY for x in upstream]):
            try:
                return None, *passes.backward(job, tensors, saved, upstream, needed)
            except KernelFailure as failure:
                jobs.retire(job, failure)
        return None, *passes.formula_backward(job.operation, tensors, job.options, upstream, needed)


def _formula(target: Operation | Algebras, arguments: tuple[Any, ...], count: int) -> Any:
    return plan.cheapest(target, arguments[:count]).formula(*arguments)


def run(target: Operation | Algebras, *arguments: Any) -> Any:
    """Run an operation, or the cheapest of several, on its operands and then its options."""
    operation = target if isinstance(target, Operation) else target.operations[0]
    count, wanted = len(operation.operands), dispatch.forced()
    device_type = "cpu" if arguments[0].is_cpu else arguments[0].device.type
    if _torch.transforms_active() or _torch.forward_mode_active():  # these need the formula itself
        return _formula(target, arguments, count)
    tensors, train = arguments[:count], False
    traced = torch.compiler.is_compiling() or _torch.dispatch_modes() or torch.jit.is_tracing()
    for tensor in tensors:
        if tensor is not None:
            train = train or tensor.requires_grad
            traced = traced or type(tensor) not in ORDINARY
    if traced:
        install_workarounds()
        no_kernel = device_type not in ("cpu", "cuda") or operation.needs_formula(arguments[0].dtype)
        if _torch.exporting_to_onnx() and torch.jit.is_tracing():
            raise RuntimeError(
                "qlayers cannot be exported through TorchScript; call torch.onnx.export with dynamo=True"
            )
        if wanted == "reference" or (wanted is None and no_kernel) or _torch.exporting_to_onnx():
            return _formula(target, arguments, count)
        return getattr(torch.ops.qlayers, target.name)(*arguments, autocast_dtype(device_type), wanted)
    train = train and torch.is_grad_enabled()
    exactness: Precision = (
        precision(device_type, autocast_dtype(device_type)) if operation.follows_precision else "float32"
    )
    job = jobs.prepare(target, tensors, arguments[count:], wanted, exactness, train)
    if explain.listener.steps is not None:
        explain.note(target, job, tensors)
    if job.server.kernel is None:
        return job.operation.formula(*arguments)
    try:
        return FusedOperation.apply(job, *tensors) if train else operation.pick_results(passes.forward(job, tensors))
    except KernelFailure as failure:
        jobs.retire(job, failure)
    return run(target, *arguments)


def run_in_any_precision(operation: Operation, *arguments: Any) -> Any:
    """`run` for a step that some functions take in double precision, also while a float32 back end is forced."""
    return operation.formula(*arguments) if arguments[0].dtype in DOUBLE else run(operation, *arguments)
