"""From arguments to a job: pick the algebra and the back end, check the operands, and remember the answer."""

from typing import Any

from qlayers.backends import KernelFailure
from qlayers.runtime import dispatch, plan, self_check
from qlayers.runtime.dispatch import Server
from qlayers.runtime.passes import Job, Tensors, in_torch, make_job
from qlayers.runtime.precision import Precision
from qlayers.runtime.record import Algebras, Operation, first_of

_REMEMBERED = 4096
remembered: dict[tuple[Any, ...], Job] = {}


def prepare(
    target: Operation | Algebras,
    tensors: Tensors,
    options: tuple[Any, ...],
    wanted: str | None,
    precision: Precision,
    train: bool,
) -> Job:
    layouts = [None if tensor is None else (tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
    key = (target, options, wanted, precision, train, *layouts)
    job = remembered.get(key)
    if job is not None:
        return job
    operation, first = plan.cheapest(target, tensors), first_of(tensors)
    server = dispatch.choose(operation, first.device, first.dtype, operation.sizes(tensors)[1], wanted)
    if server.kernel is None and wanted != "reference":
        server = server._replace(kernel=in_torch(operation))
    if server.kernel is not None:
        operation.check(tensors, options)
    job = make_job(operation, tensors, options, server, precision, train, wanted)
    if server.backend != "reference" and self_check.is_due(job, tensors):
        if self_check.must_wait(job.device):
            waiting = f"{server.backend}: its kernel cannot be checked while a CUDA graph is captured"
            return job._replace(server=Server("reference", None, (waiting,)))
        try:
            self_check.verify(job, tensors)
        except KernelFailure as failure:
            retire(job, failure)
            return prepare(target, tensors, options, wanted, precision, train)
    if len(remembered) >= _REMEMBERED:
        remembered.clear()
    remembered[key] = job
    return job


def retire(job: Job, failure: KernelFailure) -> None:
    """Leave an operation to the reference from now on, or raise if its back end was forced."""
    reason = f"the {job.server.backend} kernel of {job.operation.name} {failure}"
    remembered.clear()
    dispatch.retire(job.server.backend, job.operation, job.device, reason, job.wanted)
