"""Make the planner take other ways than the cheapest. Every way must give the same numbers."""

import contextlib
import random
from unittest import mock

from qlayers.planning import cost_model
from qlayers.runtime import executor


@contextlib.contextmanager
def _with_costs(cost_of):
    def can_win(self, *ingredients):
        return all(x is not None for x in ingredients)

    with mock.patch.object(cost_model, "cost_of", cost_of), mock.patch.object(cost_model.Choice, "can_win", can_win):
        executor.forget()
        try:
            yield
        finally:
            executor.forget()


def favouring(operation, by=1e13):
    """Plans use this operation wherever they can, or with a negative `by` only where they must."""
    cost_of = cost_model.cost_of
    return _with_costs(lambda stage: cost_of(stage) - by * (stage.operation.name == operation))


def at_random(seed):
    """Each operation is made up to a thousand times cheaper or dearer."""
    cost_of = cost_model.cost_of
    return _with_costs(lambda x: cost_of(x) * 10 ** random.Random(f"{seed} {x.operation.name}").uniform(-3, 3))
