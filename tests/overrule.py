import contextlib
from unittest import mock

from qlayers.runtime import jobs, plan
from qlayers.runtime.record import Algebras


@contextlib.contextmanager
def overruled(choose):
    """Let choose(the cheapest algebra's name, all their names) pick the algebra."""
    cheapest = plan.cheapest

    def instead(target, tensors):
        if not isinstance(target, Algebras):
            return target
        named = {operation.name: operation for operation in target.operations}
        return named[choose(cheapest(target, tensors).name, list(named))]

    with mock.patch.object(plan, "cheapest", instead), mock.patch.object(jobs, "remembered", {}):
        yield
