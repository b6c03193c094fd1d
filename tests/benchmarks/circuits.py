"""Parametrised circuits, beside an expert's plain torch and, where it is installed, PennyLane.

Each has RY(x_i) on each qubit, then layers of RZ, RY, RZ on each qubit and a ring of CNOTs, and gives every ⟨Z_i⟩.
The rivals are not compiled, because inductor leaves complex operations to eager torch.
"""

import importlib.util
from functools import partial, reduce

import torch
from torch import nn

import qlayers as ql
from tests.benchmarks.jobs import Job, Maker


def ry(angles):
    cos, sin = (angles / 2).cos(), (angles / 2).sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))


def kron(gates):
    """[..., k, 2, 2] -> [..., 2^k, 2^k]"""
    return reduce(
        lambda a, b: (a[..., :, None, :, None] * b[..., None, :, None, :]).flatten(-2).flatten(-3, -2), gates.unbind(-3)
    )


def product(kets):
    """[n, 2, B] -> [2^n, B], by halves so that only the last product is large."""
    if len(kets) == 1:
        return kets.squeeze(0)
    left, right = kets.chunk(2)
    return (product(left)[:, None] * product(right)).flatten(0, 1)


class Permute(torch.autograd.Function):
    """A gather whose backward pass is a gather too."""

    @staticmethod
    def forward(ctx, kets, order, inverse):
        ctx.inverse = inverse
        return kets.index_select(0, order)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.index_select(0, ctx.inverse), None, None


def with_pennylane(x, weight, reupload):
    import pennylane as qml

    wires = range(x.shape[1])

    @qml.qnode(qml.device("default.qubit", wires=wires), diff_method="backprop")
    def node(x, weight):
        for part in weight.split(1) if reupload else [weight]:
            qml.AngleEmbedding(x, wires, rotation="Y")
            qml.StronglyEntanglingLayers(part, wires, ranges=[1] * len(part))
        return [qml.expval(qml.Z(wire)) for wire in wires]

    return torch.stack(node(x, weight), -1).to(x.dtype)


def circuit(B, Q, L, reupload=False):
    """Q qubits and L layers."""
    net = nn.Sequential(ql.Circuit(Q, L, reupload=reupload, ranges=[1] * L), ql.PauliReadout())
    x, weight, dim = torch.randn(B, Q, requires_grad=True), net[0].weight, 2**Q
    index, bit = torch.arange(dim), 1 << torch.arange(Q).flip(0)
    goes = reduce(lambda s, i: s ^ (s & bit[i] != 0) * bit[(i + 1) % Q], range(Q), index)  # where the ring sends |s⟩
    comes, signs = goes.argsort(), (1.0 - 2 * (index & bit[:, None] != 0))[:, goes]  # the last ring is in the signs
    order = (torch.arange(B) * dim + comes[:, None]).flatten()
    inverse = order.argsort()
    phases = torch.tensor([[-0.5, 0.5, -0.5, 0.5], [0, 0, 0, 0], [-0.5, -0.5, 0.5, 0.5]])
    y_basis = torch.tensor([[1, 1], [1j, -1j]]) / 2**0.5  # RY(t) = V RZ(t) V†

    def rotations():
        return ry(weight[..., 1]) * (1j * (weight @ phases)).exp().unflatten(-1, (2, 2))

    def encoded():
        half = x.T.contiguous() / 2
        return torch.stack([half.cos(), half.sin()], 1)

    def matrix():
        """All the layers as one matrix, applied to a real product state with the batch last."""
        u = reduce(lambda u, layer: layer @ u.index_select(0, comes), kron(rotations()))
        return (signs.repeat(1, 2) @ (torch.cat([u.real, u.imag]) @ product(encoded())).square()).T

    def apply(factors, kets):
        for factor in factors:  # one product each, which moves its axis last: [dim, B] ends as [B, dim]
            kets = kets.view(len(factor), -1).T @ factor.T
        return kets.view(B, dim)

    def blocks(size, leave_y):
        """The first layer within the product state, the others as Kronecker blocks, and a ring as one gather."""
        factors, (first, rest) = encoded().cfloat(), rotations().split([1, L - 1])
        kets = Permute.apply(product(first[0] @ factors), comes, goes)
        if reupload:  # an upload is diagonal in Y's basis, so that the blocks stay shared
            upload, rest = product(y_basis.mH @ factors * 2**0.5), rest @ y_basis
        for layer, gates in enumerate(zip(*map(kron, rest.split(size, 1)), strict=True)):
            kets = Permute.apply(kets.flatten(), order, inverse) if layer else kets
            kets = apply(gates, (apply(leave_y, kets).T * upload).contiguous() if reupload else kets)
        return (kets * kets.conj()).real @ signs.T

    rivals = {
        f"blocks of {size}": partial(blocks, size, [kron(part) for part in y_basis.mH.expand(Q, 2, 2).split(size)])
        for size in (3, 4, 5)
    }
    if Q <= 8 and not reupload:
        rivals["matrix"] = matrix
    pennylane = partial(with_pennylane, x, weight, reupload) if importlib.util.find_spec("pennylane") else None
    return Job([x, weight], partial(net, x), rivals, compiled={}, pennylane=pennylane)


CIRCUITS = {
    "circuit-small": Maker("circuits", circuit, dict(B=32, Q=4, L=2)),
    "quanvolution": Maker("circuits", circuit, dict(B=12544, Q=4, L=2)),
    "reupload": Maker("circuits", partial(circuit, reupload=True), dict(B=256, Q=8, L=4)),
    "circuit-deep": Maker("circuits", circuit, dict(B=64, Q=12, L=6)),
    "circuit-wide": Maker("circuits", circuit, dict(B=2, Q=18, L=3)),
}
