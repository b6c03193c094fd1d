"""Interference between two sets of probabilities."""

import torch
from torch import Tensor

from qlayers.runtime import checks
from qlayers.runtime.entry import entry
from qlayers.runtime.tensors import broadcast, divide, is_readable

_ROUNDING = 1e-5  # how far below zero a measured probability may lie


def _root(probability: Tensor) -> tuple[Tensor, Tensor]:
    """The root, with no gradient at zero, and a zero that carries the gradient which its square then lacks."""
    zero = probability < torch.finfo(probability.dtype).tiny
    root = torch.where(zero, 0, torch.where(zero, 1, probability).sqrt())
    return root, torch.where(zero, probability - probability.detach(), 0)


def _coefficient(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    if isinstance(value, (int, float, torch.SymFloat)):
        return torch.ones((), dtype=like.dtype, device=like.device) * value
    if checks.numbers(name, value, "[..., C]", 0, real=True).ndim > 0:
        checks.same_device(name, value, "p", like)
    return value.to(like)


@entry
def interfere(
    p: Tensor,
    q: Tensor,
    theta: Tensor | float,
    alpha: Tensor | float = 1.0,
    beta: Tensor | float = 1.0,
    normalize: bool = True,
) -> Tensor:
    """Fuse probabilities by the two-path law, P = α²p + β²q + 2αβ √(pq) cos θ, with α and β scaled to α² + β² = 1.

    At p = 0 or q = 0, where the root has no derivative, the gradient leaves the last term out.

    Args:
        p: probabilities `[..., C]` of the first path.
        q: those of the second. It broadcasts, as do the next three.
        theta: the phase between the paths, in radians; π/2 gives the classical average.
        alpha: the real amplitude of the first path.
        beta: that of the second.
        normalize: scale P to sum to one over the last axis, unless it is all zero.

    Returns:
        `[..., C]`, not negative.

    Example:
        >>> interfere(torch.tensor([0.5, 0.5]), torch.tensor([0.5, 0.5]), theta=torch.tensor([0, torch.pi / 2]))
        tensor([0.6667, 0.3333])
    """
    checks.numbers("p", p, "[..., C]", 1, real=True)
    checks.compatible("q", checks.numbers("q", q, "[..., C]", 1, real=True), "p", p)
    dtype = torch.promote_types(p.dtype, q.dtype)
    p, q = [x.to(torch.promote_types(dtype, torch.float32)) for x in (p, q)]
    theta, alpha, beta = _coefficient("theta", theta, p), _coefficient("alpha", alpha, p), _coefficient("beta", beta, p)
    broadcast("p, q, theta, alpha and beta", p.shape, q.shape, theta.shape, alpha.shape, beta.shape)
    delicate = not (is_readable(p) and p.numel() and q.numel() and p.min().minimum(q.min()) > 1e-30)
    if delicate:
        negative = (p < -_ROUNDING) | (q < -_ROUNDING)
        checks.forbid(negative, "p and q must not be negative; for logits pass logits.softmax(-1)")
    (root_p, lost_p), (root_q, lost_q) = [_root(x) if delicate else (x.sqrt(), x) for x in (p, q)]
    # As a squared modulus, paths that cancel cannot round below zero.
    along, across = torch.addcmul(alpha * root_p, root_q, beta * theta.cos()), root_q * (beta * theta.sin())
    fused = torch.addcmul(along.square(), across, across)
    if delicate:
        fused = fused + alpha.square() * lost_p + beta.square() * lost_q
    return divide(fused, fused.sum(-1, True) if normalize else alpha.square() + beta.square()).to(dtype)
