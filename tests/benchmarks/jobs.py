"""Whole jobs as users write them with qlayers, beside what a competent user writes in plain torch.

`JOBS[name]()` makes one on DEVICE. This file imports only torch and qlayers, so that it can time any tree of qlayers.
"""

# ruff: noqa: E731

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import qlayers as ql
import qlayers.functional as Q

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = {"B": 6, "U": 3, "L": 4, "D": 5, "G": 7, "V": 30, "K": 2, "N": 8, "Q": 3, "C": 6, "W": 2}


@dataclass
class Job:
    leaves: list[torch.Tensor]  # every floating-point input and parameter
    ours: Callable
    rivals: dict[str, Callable]
    naive: Callable | None = None  # the paper's formula, with every outer product stored
    stored: int = 0  # the complex numbers in those outer products
    fixed: tuple[torch.Tensor, ...] = ()  # inputs that get no gradient but must share the leaves' precision
    compiled: dict[str, Callable] | None = None  # the rivals to time under torch.compile; by default, all of them
    pennylane: Callable | None = None
    from_leaves: Callable | None = None  # what `ours` computes, where `ours` reads a table that was made earlier
    # Maps the leaves to themselves through the normalisations that qlayers differentiates and the rivals skip.
    constrain: Callable | None = None


@dataclass(frozen=True, eq=False)
class Maker:
    group: str
    kind: Callable[..., Job]
    full: dict[str, int]
    trains: bool = True

    def sizes(self, tiny=False, batches=1):
        sizes = {axis: min(size, TINY[axis]) if tiny else size for axis, size in self.full.items()}
        return sizes | {"B": batches * sizes["B"]}

    def __call__(self, tiny=False, batches=1):
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return self.kind(**self.sizes(tiny, batches))


def leaf(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def abs2(z):
    return z.real.square() + z.imag.square()


def unit(z):
    return z * abs2(z).sum(-1, keepdim=True).clamp_min(1e-30).rsqrt()


def outer(z):
    return z.unsqueeze(-1) * z.conj().unsqueeze(-2)


def gram(kets):
    kets = unit(kets)
    return kets.mT @ kets.conj() / kets.shape[-2]


def matrices(*batch, D):
    return gram(torch.randn(*batch, 2 * D, D, dtype=torch.complex64)).requires_grad_()


def isometry(*shape):
    """Matrices `[..., R, D]` whose columns, one matrix under another, are orthonormal."""
    columns = torch.linalg.qr(torch.randn(shape, dtype=torch.complex64).flatten(0, -2)).Q
    return columns.contiguous().view(shape).requires_grad_()


def gram_schmidt(matrix):
    q, r = torch.linalg.qr(matrix)
    return q * r.diagonal().detach().sgn()  # threaded MKL leaves the last of a square complex


def cholesky_qr(matrix):
    lower = torch.linalg.cholesky_ex(matrix.mH @ matrix).L  # `cholesky` would wait for the device to check it
    return torch.linalg.solve_triangular(lower.mH, matrix, upper=True, left=False)


def through(kraus, rho):
    return torch.einsum("bkic,kjc->bij", torch.einsum("kia,bac->bkic", kraus, rho), kraus.conj())


def shannon(values):
    return -(values * values.clamp_min(1e-15).log()).sum(-1).float()


def entropy_of_rows(rows, weight=1):
    """Of weight · Σ x x† from the smaller Gram matrix, in double precision as qlayers takes spectra."""
    rows = rows.cdouble()
    smaller = rows @ rows.mH if rows.shape[-2] <= rows.shape[-1] else rows.mH @ rows
    return shannon(weight * torch.linalg.eigvalsh(smaller))


def naive_mix(kets):
    return outer(unit(kets)).mean(-3)


def naive_born(rho, vectors):
    return (rho.flatten(-2) @ outer(unit(vectors)).flatten(-2).mH).real


def sentences(B, L, V):
    """Ids with 0 for padding. At 64 × 128, as in MUStARD and Reddit, half the slots count and a sixth are distinct."""
    lengths = (0.42 * L * (0.6 * torch.randn(B)).exp()).clamp(1, L).long()
    lengths[0] = L
    ids = 1 + torch.multinomial(torch.arange(1, V).float().pow(-1.1), B * L, replacement=True).view(B, L)
    return ids * (torch.arange(L) < lengths[:, None])


class Text:
    """A padded batch, a table of words and a measurement."""

    def __init__(self, B, L, D, G, V):
        self.words, self.head = ql.ComplexEmbedding(V, D, padding_idx=0), ql.Measurement(D, G)
        torch.nn.init.normal_(self.words.phase)
        self.ids = sentences(B, L, V)
        self.mask = self.ids != 0
        self.shares = self.mask / self.mask.sum(1, keepdim=True)
        self.leaves = [*self.words.parameters(), self.head.weight]
        self.stored = (B * L + G) * D * D

    def mixture(self, window=None):
        layer = ql.ComplexEmbeddingMixture(*self.words.amplitude.shape, padding_idx=0, window=window)
        layer.amplitude, layer.phase = self.words.amplitude, self.words.phase
        return layer

    def _look_up(self, ids):
        amplitude, phase = F.embedding(ids, self.words.amplitude), F.embedding(ids, self.words.phase)
        norm = amplitude.norm(dim=-1)
        amplitude = amplitude / norm.clamp_min(1e-12)[..., None]
        return norm, amplitude * phase.cos(), amplitude * phase.sin()

    def outcomes(self, ids):
        """The norm and the outcomes of each word, by one real matrix product."""
        norm, re, im = self._look_up(ids)
        vr, vi = F.normalize(self.head.weight.flatten(1), dim=1).view_as(self.head.weight).unbind(-1)
        block = torch.cat([torch.cat([vr, vi], 1), torch.cat([-vi, vr], 1)])
        x, y = (torch.cat([re, im], -1) @ block.T).chunk(2, -1)
        return norm, x * x + y * y

    def projectors(self):
        norm, re, im = self._look_up(self.ids)
        return norm, outer(torch.complex(re, im))

    def born(self, rho):
        return naive_born(rho, torch.view_as_complex(self.head.weight))

    def naive(self):
        return self.born((self.shares[..., None, None] * self.projectors()[1]).sum(1))


def text(**sizes):
    """The README's net, on a padded batch."""
    t = Text(**sizes)
    net = torch.nn.Sequential(t.mixture(), t.head)

    def every_slot():
        return torch.einsum("bl,blg->bg", t.shares, t.outcomes(t.ids)[1])

    def distinct():
        rows, places = t.ids.unique(return_inverse=True)
        return F.embedding_bag(places, t.outcomes(rows)[1], per_sample_weights=t.shares, mode="sum")

    rivals = {"every slot": every_slot, "distinct words": distinct}
    return Job(t.leaves, lambda: net(t.ids), rivals, t.naive, t.stored)


def serve(**sizes):
    """The same net at inference, against a table of each word's outcomes that was computed once."""
    t = Text(**sizes)
    net = ql.freeze(torch.nn.Sequential(t.mixture().eval(), t.head.eval()))
    with torch.no_grad():
        table = t.outcomes(torch.arange(sizes["V"]))[1]
    rivals = {"table": lambda: F.embedding_bag(t.ids, table, mode="mean", padding_idx=0)}
    return Job(t.leaves, lambda: net(t.ids), rivals, t.naive, t.stored, from_leaves=lambda: t.head(t.mixture()(t.ids)))


def windows(**sizes):
    """CNM: windows of one to four words, measured, then the maximum over positions."""
    t, lengths, L = Text(**sizes), (1, 2, 3, 4), sizes["L"]
    layer = t.mixture(lengths)

    def means(norm, values):
        w = F.pad(norm.exp() * t.mask, (0, 3))
        weighted, top, bottom = F.pad(values, (0, 0, 0, 3)) * w[..., None], 0, 0
        for shift in range(4):
            top, bottom = top + weighted[:, shift : shift + L], bottom + w[:, shift : shift + L]
            yield top / bottom.clamp_min(1e-20)[..., None]

    def maxima(norm, values):
        return torch.cat([mean.max(1).values for mean in means(norm, values)], 1)

    def distinct():
        rows, places = t.ids.unique(return_inverse=True)
        norm, p = t.outcomes(rows)
        return maxima(norm[places], F.embedding(places, p))

    def naive():
        norm, each = t.projectors()
        mixtures = (mean.view(*each.shape, 2) for mean in means(norm, torch.view_as_real(each).flatten(2)))
        return torch.cat([t.born(torch.view_as_complex(rho)).amax(1) for rho in mixtures], 1)

    return Job(
        t.leaves,
        lambda: t.head(layer(t.ids, "norm"), max_over=t.mask).flatten(-2),
        {"every slot": lambda: maxima(*t.outcomes(t.ids)), "distinct words": distinct},
        naive,
        5 * t.stored,
    )


def padded(B, L, D, G):
    """A head on an encoder's token vectors, with its attention mask."""
    x, v, mask = leaf(B, L, D, dtype=torch.float32), leaf(G, D), sentences(B, L, 9) != 0

    def packed():
        rows, u = mask.nonzero()[:, 0], unit(v)
        re, im = (F.normalize(x[mask], dim=-1) @ torch.cat([u.real, u.imag]).T).chunk(2, -1)
        return x.new_zeros(B, G).index_add(0, rows, re * re + im * im) / mask.sum(1, keepdim=True)

    def every_slot():
        u = unit(v)
        re, im = (F.normalize(x, dim=-1) @ torch.cat([u.real, u.imag]).T).chunk(2, -1)
        return torch.einsum("bl,blg->bg", mask / mask.sum(1, keepdim=True), re * re + im * im)

    def naive():
        return naive_born(naive_mix(x * mask[..., None] + 0j), v) * L / mask.sum(1, keepdim=True)

    ours = lambda: Q.measure(Q.mix(x, mask=mask), v)
    return Job([x, v], ours, {"packed": packed, "every slot": every_slot}, naive=naive, stored=(B * L + G) * D * D)


def entangled(B, L, D, G):
    """EFNN: entangle two sequences, measure, take the maximum over time."""
    x, y, gate, v = leaf(B, L, D), leaf(B, L, D), leaf(D, D), leaf(G, D * D)
    mask = torch.ones(B, L, dtype=torch.bool)
    joint = lambda: unit((x[..., None] * y[..., None, :] * gate).flatten(-2))
    return Job(
        [x, y, gate, v],
        lambda: Q.measure(Q.entangle(x, y, gate), v, max_over=mask),
        {"plain": lambda: abs2(joint() @ unit(v).mH).amax(1)},
        lambda: naive_born(outer(joint()), v).amax(1),
        (B * L + G) * D**4,
    )


def ragged(B, D, G):
    """Sets of very different sizes, such as the nodes of graphs."""
    sizes = (8 * (1.2 * torch.randn(B)).exp()).clamp(1, 512).long()
    kets, v, rows = leaf(int(sizes.sum()), D), leaf(G, D), torch.repeat_interleave(sizes)
    offsets = sizes.cumsum(0) - sizes
    total = lambda each: each.new_zeros(B, *each.shape[1:]).index_add(0, rows, each)
    return Job(
        [kets, v],
        lambda: Q.measure(Q.mix(kets, offsets=offsets), v),
        {"index_add": lambda: total(abs2(unit(kets) @ unit(v).mH)) / sizes[:, None]},
        lambda: naive_born(total(outer(unit(kets))), v) / sizes[:, None],
        (len(kets) + G) * D * D,
    )


def shared_kets(B, L, D, G):
    """Each position mixes the same kets with its own weights."""
    kets, v, w = leaf(B, L, D), leaf(G, D), torch.rand(B, L, L).requires_grad_()
    return Job(
        [kets, v, w],
        lambda: Q.measure(Q.mix(kets[:, None], w), v),
        {"plain": lambda: (w / w.sum(-1, True)) @ abs2(unit(kets) @ unit(v).mH)},
        lambda: naive_born(torch.einsum("btl,blij->btij", w / w.sum(-1, True) + 0j, outer(unit(kets))), v),
        (2 * B * L + G) * D * D,
    )


def evolve(B, L, D, G):
    kets, u, v = leaf(B, L, D), isometry(D, D), leaf(G, D)
    return Job(
        [kets, u, v],
        lambda: Q.measure(Q.evolve(Q.mix(kets), u), v),
        {"operators evolved": lambda: abs2(unit(kets) @ (unit(v).conj() @ u).mT).mean(1)},
        naive=lambda: naive_born(u @ naive_mix(kets) @ u.mH, v),
        stored=(B * L + G) * D * D,
    )


def channel(B, D, K):
    rho, kraus = matrices(B, D=D), isometry(K, D, D)

    def superoperator():
        joint = torch.einsum("kia,kjb->abij", kraus, kraus.conj()).reshape(D * D, D * D)
        return (rho.flatten(1) @ joint).view_as(rho)

    return Job(
        [rho, kraus],
        lambda: Q.apply_channel(ql.DensityMatrix.from_dense(rho), kraus).to_dense(),
        {"einsum": lambda: through(kraus, rho)} | ({"superoperator": superoperator} if D <= 32 else {}),
        naive=lambda: (kraus @ rho[:, None] @ kraus.mH).sum(1),
        stored=B * K * D * D,
        constrain=lambda rho, kraus: ((rho + rho.mH) / 2, kraus),
    )


def povm(B, L, D, K):
    kets, layer, origin = leaf(B, L, D), ql.POVM(D, K), torch.eye(D).repeat(K, 1) / K**0.5

    def probabilities(rho, orthonormalise):
        m = orthonormalise(torch.view_as_complex(layer.offset).flatten(0, 1) + origin).view(K, D, D)
        return torch.view_as_real(rho).flatten(1) @ torch.view_as_real(m.mH @ m).flatten(1).T

    return Job(
        [kets, layer.offset],
        lambda: layer(Q.mix(kets)),
        {"Cholesky": lambda: probabilities(gram(kets), cholesky_qr)},
        naive=lambda: probabilities(naive_mix(kets), gram_schmidt),
        stored=B * L * D * D,
    )


def unitary(B, D):
    kets, layer, origin = leaf(B, D), ql.Unitary(D), torch.eye(D)
    rivals = {"QR": lambda: kets @ gram_schmidt(torch.view_as_complex(layer.offset) + origin).mT}
    return Job([kets, layer.offset], lambda: layer(kets), rivals)


def retrieval(B, N, L, D):
    """tr(ρσ) of each of B queries with each of N documents, as in a contrastive loss."""
    a, b = leaf(B, max(2, L // 4), D), leaf(N, L, D)

    def packed():
        rho, sigma = gram(a), gram(b)
        return (rho.real + rho.imag).flatten(1) @ (sigma.real + sigma.imag).flatten(1).T

    def factored():
        return abs2(unit(a).flatten(0, 1) @ unit(b).flatten(0, 1).mH).view(B, -1, N, L).mean((1, 3))

    return Job(
        [a, b],
        lambda: Q.overlap(Q.mix(a)[:, None], Q.mix(b)[None]),
        {"packed": packed, "factored": factored},
        naive=lambda: (naive_mix(a).flatten(1) @ naive_mix(b).flatten(1).mH).real,
        stored=(a.numel() + b.numel()) * D,
    )


def entropy(B, L, D):
    kets = leaf(B, L, D)
    return Job(
        [kets],
        lambda: Q.entropy(Q.mix(kets)),
        {"eigvalsh": lambda: entropy_of_rows(unit(kets), 1 / L)},
        naive=lambda: shannon(torch.linalg.eigvalsh(naive_mix(kets))),
        stored=B * L * D * D,
    )


def fidelity(B, L, D):
    """It has no naive form: the root of a singular matrix has no finite gradient."""
    x, y = leaf(B, L, D), leaf(B, L, D)
    rivals = {"svdvals": lambda: (torch.linalg.svdvals(unit(x) @ unit(y).mH).sum(-1) / L).square()}
    return Job([x, y], lambda: Q.fidelity(Q.mix(x), Q.mix(y)), rivals)


def reduced(B, L, D):
    """The purity of one of two subsystems."""
    kets = leaf(B, L, D * D)

    def plain():
        k = unit(kets).view(B, L, D, D).transpose(1, 2).flatten(2)
        return abs2(k @ k.mH / L).sum((1, 2))

    return Job(
        [kets],
        lambda: Q.purity(Q.partial_trace(Q.mix(kets), (D, D), [0])),
        {"plain": plain},
        naive=lambda: abs2(torch.einsum("bikjk->bij", naive_mix(kets).view(B, D, D, D, D))).sum((1, 2)),
        stored=B * L * D**4,
    )


JOBS = {
    "text-large": Maker("batches", text, dict(B=64, L=128, D=768, G=1400, V=30522)),
    "text-small": Maker("batches", text, dict(B=128, L=56, D=100, G=100, V=20000)),
    "serve-one": Maker("serving", serve, dict(B=1, L=32, D=768, G=1400, V=30522), trains=False),
    "serve-batch": Maker("serving", serve, dict(B=64, L=128, D=300, G=200, V=30522), trains=False),
    "windows": Maker("batches", windows, dict(B=64, L=60, D=50, G=300, V=20000)),
    "padded": Maker("batches", padded, dict(B=64, L=128, D=384, G=256)),
    "entangled": Maker("batches", entangled, dict(B=64, L=50, D=10, G=30)),
    "ragged": Maker("batches", ragged, dict(B=128, D=64, G=64)),
    "shared-kets": Maker("batches", shared_kets, dict(B=32, L=48, D=32, G=32)),
    "evolve": Maker("toolbox", evolve, dict(B=64, L=32, D=256, G=64)),
    "channel-small": Maker("toolbox", channel, dict(B=4096, D=8, K=4)),
    "channel-large": Maker("toolbox", channel, dict(B=64, D=64, K=4)),
    "povm": Maker("toolbox", povm, dict(B=256, L=32, D=64, K=16)),
    "unitary": Maker("toolbox", unitary, dict(B=256, D=256)),
    "retrieval": Maker("toolbox", retrieval, dict(B=64, N=256, L=48, D=64)),
    "entropy-small": Maker("toolbox", entropy, dict(B=4096, L=4, D=64)),
    "entropy-large": Maker("toolbox", entropy, dict(B=64, L=48, D=128)),
    "fidelity": Maker("toolbox", fidelity, dict(B=256, L=16, D=64)),
    "reduced": Maker("toolbox", reduced, dict(B=512, L=8, D=16)),
}
