"""Make the planner take other ways than the cheapest. Every way must give the same numbers."""

import contextlib
import random
from unittest import mock

from qlayers.planning import cost_model
from qlayers.runtime import dispatch, executor


@contextlib.contextmanager
def _replanned(*patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.callback(executor.forget)
        executor.forget()
        yield


def _with_costs(cost_of):
    def can_win(self, *ingredients):
        return all(x is not None for x in ingredients)

    patches = (
        mock.patch.object(cost_model, "cost_of", cost_of),
        mock.patch.object(cost_model.Choice, "can_win", can_win),
    )
    return _replanned(*patches)


def planned_for(target):
    """Plans follow the costs of another kind of device."""
    return _replanned(mock.patch.object(dispatch, "target_of", lambda *_: target))


def favouring(operation, by=1e13):
    """Plans use this operation wherever they can, or with a negative `by` only where they must."""
    cost_of = cost_model.cost_of
    return _with_costs(lambda stage: cost_of(stage) - by * (stage.operation.name == operation))


def at_random(seed):
    """Each operation is made up to a thousand times cheaper or dearer."""
    cost_of = cost_model.cost_of
    return _with_costs(lambda x: cost_of(x) * 10 ** random.Random(f"{seed} {x.operation.name}").uniform(-3, 3))
