"""When a lazy state is computed after all, so that laziness never repeats much work.

The states that share a link note on it how it has been used.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qlayers import _torch
from qlayers.planning import readers
from qlayers.planning.chain.bases import Kept
from qlayers.planning.chain.link import CARRIED, ENLARGED, FOLDED, MAPPED, Link
from qlayers.planning.chain.maps import Channel, Channels, PartialTrace
from qlayers.planning.chain.pools import Scale
from qlayers.planning.chain.views import View
from qlayers.planning.cost_model import total_cost
from qlayers.runtime.programs import plan_of
from qlayers.runtime.tensors import contract, is_readable, runs_eagerly
from qlayers.states import links

MOST_LINKS = 32  # a longer chain is taken for a loop, and from then on each step is computed when it is made
_SHORTEST_RUN = 24  # of channels that are folded into one link; a chain then holds at most about 250 of them
_FEWEST_ENTRIES = 2**17  # a run is not folded if the batch's matrices hold fewer, since planning would not pay
_MOST_READS = 8  # through a folded run before it is applied and kept, as when a loop's steps are read afterwards
_LARGEST_DRIFT = 0.01  # of the trace, in one of those channels


def may_keep(link: Link) -> bool:
    """Not under a tracer, nor in a checkpointed block, whose second run must repeat the first."""
    return runs_eagerly(link.held) and not _torch.may_hook_saved_tensors()


def is_due(link: Link) -> bool:
    """For a link whose chain is too long or comes from a loop: whether to compute it now rather than leave it lazy."""
    if link.length > MOST_LINKS:
        return True
    if link.flags & ENLARGED or not link.parents or isinstance(link, (View, Scale)):
        return False
    return not (isinstance(link, Channel) and not link.parent.parents and may_keep(link))


def with_room(link: Link) -> Link:
    """For an enlarged state: compute the long chains of reduced states that it was just made from.

    Otherwise the limit on a chain's length might be reached among the gates that follow, where the matrices are large.
    """
    for parent in link.parents:
        if isinstance(parent, PartialTrace) and parent.length > MOST_LINKS // 2:
            keep_result(parent)
    return _shortened(link) if may_keep(link) else link


def keep_result(link: Link) -> None:
    """Apply the link's maps once and for all. Every chain that extends it then starts from the result."""
    if link.kept is not None or not link.flags & MAPPED or not may_keep(link):
        return
    # A read under no_grad must not take the gradient from a later one.
    loses = not torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in link.tensors])
    if not (loses or (torch.is_inference_mode_enabled() and not link.held.is_inference())):
        # In a loop, each step is read and then extended.
        in_a_loop = bool(link.flags & CARRIED) or any([parent.spent >= 0 for parent in link.parents])
        kept = links.materialised(_shortened(link), links.is_smaller_as_kets(link), in_a_loop)
        # A NaN may be padding that a later mask leaves out. Only the chain can keep it out of the gradients.
        if not (kept.held.requires_grad and is_readable(kept.held) and kept.held.detach().sum().isnan()):
            link.kept, Link.last_keeping = kept, object()


def _cost_of(*call: Any) -> float:
    plan = plan_of(*call)
    return 0.0 if plan is None else total_cost(tuple(plan.outputs))


def note_read(link: Link, program: Any, arguments: Sequence[Any], times: int = 1) -> None:
    """Keep the link's result as soon as reading it again and again has cost as much as that would."""
    if link.kept is not None or link.flags & FOLDED or not may_keep(link):
        return
    link.spent += times * _cost_of(program, *arguments)
    keeping = (readers.balanced_rows, link) if links.is_smaller_as_kets(link) else (readers.matrices, link, "packed")
    if link.spent >= _cost_of(*keeping):
        keep_result(link)


def _note_read_of_runs(link: Link) -> None:
    """Apply a folded run once it has been read through often, since each new chain over it takes long to plan."""
    if link.flags & FOLDED and link.kept is None:
        for parent in link.parents:
            _note_read_of_runs(parent)
        if isinstance(link, Channels):
            link.reads += 1
            if link.reads > _MOST_READS:
                keep_result(link)


def to_be_read(link: Link, program: Any, arguments: Sequence[Any]) -> Link:
    """What a program is given for a chain with maps, which is one of its arguments."""
    if link.flags & FOLDED:
        _note_read_of_runs(link)
        return to_be_extended(link)
    link.uses += 1
    if link.flags & (CARRIED | ENLARGED) == CARRIED and isinstance(link, Channel):  # the loop will go on from it
        keep_result(link)
        if link.kept is not None and may_keep(link) and link.num_kets is None:
            return link.kept
    if link.spent < 0:
        link.spent = 0.0  # the first read is free
    else:
        note_read(link, program, arguments)
    return Kept(link, link.kept) if link.kept is not None and may_keep(link) else link


def to_be_extended(link: Link) -> Link:
    """What a new link is put on, for a chain with maps."""
    link.uses += 1
    short = _shortened(link)
    return short if short is not link and may_keep(link) else link


def _shortened(link: Link) -> Link:
    """The same states, from the last links of their chain whose maps have been applied already."""
    if link.kept is not None:
        return link.kept
    if link.unkept_at is (mark := Link.last_keeping):
        return link
    parents = tuple([_shortened(parent) if parent.flags & MAPPED else parent for parent in link.parents])
    if parents != link.parents:
        return link.remade(parents, link.own)
    link.unkept_at = mark
    return link


def folded(link: Link) -> Link:
    """The same states, with a long run of shared channels at the end of their chain as one link.

    That suits a deep circuit, but not a loop that reads its steps, since each of those would need a plan.
    """
    if link.flags & CARRIED or not may_keep(link) or math.prod(link.batch) * link.dim**2 < _FEWEST_ENTRIES:
        return link
    run: list[Channel] = []
    rest = link
    while isinstance(rest, Channel) and rest.own[0].ndim == 3 - rest.single and rest.uses <= 1:
        run.append(rest)
        rest = rest.parent
    if len(run) < _SHORTEST_RUN or links.is_smaller_as_kets(link):
        return link
    return Channels.of(run) if _keep_the_trace([x.own[0] for x in run if not x.keeps_trace]) else link


def _keep_the_trace(operators: list[Tensor]) -> bool:
    """Whether each channel surely has Σ K†K near the identity.

    Through a long run of other channels, an observable can overflow or vanish although the state does neither.
    """
    if not all([is_readable(x) for x in operators]):
        return False
    for shape in {x.shape for x in operators}:
        kraus = torch.stack([x.detach() for x in operators if x.shape == shape]).flatten(1, -2)
        drift = contract("nki,nkj->nij", kraus.conj(), kraus) - torch.eye(shape[-1], device=kraus.device)
        if not (drift.abs().sum(-1) <= _LARGEST_DRIFT).all():
            return False
    return True
