"""Nets from the literature, written as a new user would, each beside an expert's plain torch."""

# ruff: noqa: E731

import math
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import nn

import qlayers as ql
import qlayers.functional as Q
from tests.benchmarks.circuits import kron, ry
from tests.benchmarks.jobs import Job, Maker, gram, leaf, sentences


def weight(*shape, scale=1.0):
    return nn.Parameter(scale * torch.randn(*shape))


def nnqlm(B, L, D, C, W, V):
    """NNQLM-II (Zhang et al. 2018): C filters of side W over ρ_q ρ_a, then the maxima of the rows and columns."""
    words, places = nn.Embedding(V, D, padding_idx=0), weight(2, L, scale=0.1)
    conv, head = nn.Conv2d(1, C, W), nn.Linear(2 * C * (D - W + 1), 2)
    inputs = sentences(B, max(2, L // 4), V), sentences(B, L, V)

    def read(joint):
        maps = conv(D * joint[:, None])
        return head(torch.cat([maps.amax(2), maps.amax(3)], 1).tanh().flatten(1))

    def ours():
        rho, sigma = (Q.mix(words(ids), w[: ids.shape[1]].exp()) for ids, w in zip(inputs, places, strict=True))
        return read(Q.product(rho, sigma).real)

    def matrix(ids, w):
        x, w = words(ids), w[: ids.shape[1]].exp() * (ids != 0)
        return (x * (w / w.sum(1, True) / x.square().sum(-1).clamp_min(1e-24))[..., None]).mT @ x

    plain = lambda: read(matrix(inputs[0], places[0]) @ matrix(inputs[1], places[1]))
    return Job([words.weight, places, *conv.parameters(), *head.parameters()], ours, {"plain": plain})


def qsann(B, L, N, V):
    """QSANN (Li et al. 2022): a word is the angles of a circuit on N qubits; three more give query, key and values.

    A circuit is Rx and Ry on each qubit, a ring of CNOTs, and Ry again. Attention is exp(−(⟨Z₀⟩_q − ⟨Z₀⟩_k)²).
    """
    table, thetas, head = weight(V, 3 * N), weight(3, 3, N), nn.Linear(3 * N, 2)
    ids, dim, wires = sentences(B, L, V), 2**N, range(N)

    def attend(circuits):
        rows, places = ids.unique(return_inverse=True)  # both sides run each distinct word once
        x, mask = F.embedding(rows, table), ids != 0
        found = circuits(x.unflatten(1, (3, N)))
        q, k, values, x = F.embedding(places, torch.cat([found, x], 1)).split([1, 1, 3 * N, 3 * N], -1)
        y = x + (-(q - k.mT).square()).masked_fill(~mask[:, None], -1e9).softmax(-1) @ values
        return head((y * mask[..., None]).sum(1) / mask.sum(1, True))

    def ansatz(first):
        turns = [[(gate, (i,), first + k * N + i) for i in wires] for k, gate in enumerate(("rx", "ry", "ry"))]
        return [*turns[0], *turns[1], *[("cnot", (i, (i + 1) % N)) for i in wires], *turns[2]]

    gates = [*[("h", (i,)) for i in wires], *ansatz(0), *ansatz(3 * N)]
    # Among the 3 · 3N readings of a word: the query's Z₀, the key's Z₀, and each qubit's X, Y and Z of the values.
    columns = torch.tensor([2 * N, 5 * N, *[(6 + k) * N + i for i in wires for k in range(3)]])

    def ours(angles):
        kets = Q.circuit(gates, angles.flatten(1)[:, None], thetas.flatten(1))  # [words, 3, dim]
        return Q.pauli_expectations(kets, "xyz").flatten(1).index_select(1, columns)

    index, bit = torch.arange(dim), 1 << torch.arange(N).flip(0)
    ring = reduce(lambda s, i: s ^ (s & bit[i] != 0) * bit[(i + 1) % N], wires, index).argsort()
    signs, flips = 1.0 - 2 * (index & bit[:, None] != 0), (index ^ bit[:, None]).flatten()

    def plain(angles):
        # Rx on |+⟩ is a global phase, so a word's ket is real. Its last layer is two small Kronecker factors.
        _, middle, last = angles.unbind(1)
        c, s, last, half = (middle / 2).cos(), (middle / 2).sin(), ry(last), N // 2
        psi = kron(torch.stack([c - s, c + s], -1)[..., None] * 0.5**0.5).flatten(1).index_select(1, ring)
        psi = (kron(last[:, :half]) @ psi.view(len(psi), 2**half, -1) @ kron(last[:, half:]).mT).flatten(1)
        (_, middle, last), turn = ry(thetas).unbind(1), thetas[:, 0, :, None, None] / 2
        first = torch.complex(middle * turn.cos(), -middle.flip(-1) * turn.sin())
        u = kron(last)[:, None] @ torch.view_as_real(kron(first)).movedim(-1, 1).index_select(2, ring)
        q, k, values = (u.flatten(0, 2) @ psi.T).view(3, 2 * dim, -1)  # the words run along the last axis
        z = lambda psi, signs: signs.repeat(1, 2) @ psi.square()
        re, im = values.view(2, dim, -1)
        other_re, other_im = values.view(2, dim, -1).index_select(1, flips).view(2, N, dim, -1)
        x, y = (re * other_re + im * other_im).sum(1), 2 * (signs[:, None] @ (re * other_im))[:, 0]
        each = torch.stack([x, y, z(values, signs)], 1).flatten(0, 1)
        return torch.cat([z(q, signs[:1]), z(k, signs[:1]), each]).T

    return Job([table, thetas, *head.parameters()], partial(attend, ours), {"plain": partial(attend, plain)})


def dmkdc(B, C, D, G, K):
    """DMKDC (González et al. 2022): D Fourier features of C inputs, scored against G learned matrices of rank K."""
    x, waves, shifts = torch.randn(B, C), torch.randn(C, D) / C**0.5, 2 * math.pi * torch.rand(D)
    vectors, logits = weight(G, K, D, scale=D**-0.5), weight(G, K, scale=0.1)
    fourier = lambda: torch.addmm(shifts, x, waves).cos()

    def plain():
        squares = (F.normalize(fourier(), dim=-1) @ vectors.flatten(0, 1).T).square().view(B, G, K)
        return (squares * (logits.softmax(-1) / vectors.square().sum(-1))).sum(-1).log()

    ours = lambda: Q.overlap(fourier()[:, None], Q.mix(vectors, logits.softmax(-1))).log()
    return Job([vectors, logits], ours, {"plain": plain}, fixed=(x, waves, shifts))


def born_machine(B, L, D, V):
    """A uniform MPS language model (Miller et al. 2021): p(s) = (ωᵀ A_sn … A_s1 α)² / Z_n, with real cores."""
    cores = nn.Parameter((torch.eye(D) + 0.3 * torch.randn(V, D, D) / D**0.5) / V**0.5)
    alpha, omega = (nn.Parameter(1 + 0.1 * torch.randn(D)) for _ in range(2))
    ids = torch.randint(V, (B, L))

    def log_weight(kraus, ids):
        steps, last = Q.observe(alpha, kraus, ids)
        return steps.sum(-1) + Q.measure(last, omega[None])[..., 0].log()

    def ours():  # for Z, all the symbols count as one
        return log_weight(cores[:, None], ids) - log_weight(cores[None], torch.zeros_like(ids[0]))

    def plain():
        start, end = F.normalize(alpha, dim=0), F.normalize(omega, dim=0)
        h, rho, logs = start.expand(B, 1, D), torch.outer(start, start), 0
        side = cores.transpose(0, 1).contiguous()
        for step in F.embedding(ids.T, cores.mT.flatten(1)).unflatten(-1, (D, D)):
            h, rho = h @ step, (side.view(-1, D) @ rho).view(D, -1) @ side.view(D, -1).T
            length, trace = h.detach().norm(dim=-1, keepdim=True), rho.detach().trace()  # any scale is exact
            h, rho, logs = h / length, rho / trace, logs + (length.square() / trace).log()
        return logs.flatten() + (h[:, 0] @ end).square().log() - (end @ rho @ end).log()

    return Job([cores, alpha, omega], ours, {"plain": plain}, compiled={})


def graph(B, L, C, D, G):
    """Message passing among B nodes with C features: each is the mixture of about L neighbours' kets, measured."""
    features, counts = torch.randn(B, C), 1 + torch.poisson(torch.full((B,), L - 1.0)).long()
    sources, offsets = torch.randint(B, (int(counts.sum()),)), counts.cumsum(0) - counts
    lifts = nn.ModuleList([nn.Linear(C, 2 * D), nn.Linear(G, 2 * D)])
    reads, head = nn.ModuleList(ql.Measurement(D, G, scaled=True) for _ in range(2)), nn.Linear(G, 7)

    def net(layer):
        return head(layer(reads[1], lifts[1](layer(reads[0], lifts[0](features)))))

    def ours(read, rows):
        nodes = ql.DensityMatrix.from_state(torch.view_as_complex(rows.unflatten(-1, (D, 2))))
        return read(Q.mix(nodes[sources], offsets=offsets))

    def plain(read, rows):
        v = F.normalize(read.weight.flatten(1), dim=1).view(G, D, 2)
        re, im = rows @ v.flatten(1).T, rows @ torch.stack([-v[..., 1], v[..., 0]], -1).flatten(1).T
        return F.embedding_bag(sources, (re * re + im * im) * (D / rows.square().sum(-1, True)), offsets)

    leaves = [*lifts.parameters(), *reads.parameters(), *head.parameters()]
    return Job(leaves, partial(net, ours), {"plain": partial(net, plain)}, fixed=(features,))


def dual_encoder(B, L, D, V):
    """Contrastive retrieval by tr(ρ_query σ_document), with a large vocabulary and sparse gradients."""
    words = ql.ComplexEmbeddingMixture(V, D, padding_idx=0, sparse=True)
    nn.init.normal_(words.phase)
    queries, documents = sentences(B, max(2, L // 4), V), sentences(B, L, V)

    def plain():
        rows, places = torch.cat([queries, documents], 1).unique(return_inverse=True)
        amplitude, phase = (F.embedding(rows, t, padding_idx=0, sparse=True) for t in (words.amplitude, words.phase))
        norm = amplitude.norm(dim=-1)
        amplitude = amplitude / norm.clamp_min(1e-12)[:, None]
        re, im = amplitude * phase.cos(), amplitude * phase.sin()
        left, right = torch.cat([re + im, im - re], 1), torch.cat([re, im], 1)

        def packed(ids, places):  # Re ρ + Im ρ keeps the inner product
            w = norm[places].masked_fill(ids == 0, -1e9).softmax(-1)
            x, y = F.embedding(places, left) * w[..., None], F.embedding(places, right)
            return (x.view(B, -1, D).mT @ y.view(B, -1, D)).flatten(1)

        split = queries.shape[1]
        return D * (packed(queries, places[:, :split]) @ packed(documents, places[:, split:]).T)

    ours = lambda: D * Q.overlap(words(queries, "norm")[:, None], words(documents, "norm")[None])
    # Under torch 2.13, inductor refuses the sparse gradients, and the compiled remainder crashes in its backward pass.
    return Job(list(words.parameters()), ours, {"plain": plain}, compiled={})


def search(B, N, L, D):
    """B queries against N materialised documents, beside one product with their matrices, packed by hand."""
    queries, documents = leaf(B, max(2, L // 4), D).detach(), leaf(N, L, D).detach()
    pack = lambda rho: (rho.real + rho.imag).flatten(1)
    index, table = Q.mix(documents).materialize(), pack(gram(documents))
    return Job(
        [queries, documents],
        lambda: Q.overlap(Q.mix(queries)[:, None], index),
        {"packed": lambda: pack(gram(queries)) @ table.T},
        from_leaves=lambda: Q.overlap(Q.mix(queries)[:, None], Q.mix(documents)),
    )


NETS = {
    "nnqlm-large": Maker("nets", nnqlm, dict(B=100, L=100, D=50, C=65, W=40, V=20000)),  # the paper's, on TrecQA
    "nnqlm-small": Maker("nets", nnqlm, dict(B=8, L=20, D=16, C=8, W=5, V=2000)),
    "qsann-large": Maker("nets", qsann, dict(B=64, L=40, N=6, V=8000)),
    "qsann-small": Maker("nets", qsann, dict(B=8, L=12, N=4, V=2000)),
    "dmkdc-large": Maker("nets", dmkdc, dict(B=256, C=784, D=1000, G=10, K=100)),
    "dmkdc-small": Maker("nets", dmkdc, dict(B=32, C=16, D=128, G=3, K=8)),
    "born-large": Maker("nets", born_machine, dict(B=100, L=64, D=50, V=27)),
    "born-small": Maker("nets", born_machine, dict(B=16, L=16, D=8, V=27)),
    "graph-large": Maker("nets", graph, dict(B=20000, L=15, C=128, D=32, G=64)),
    "graph-small": Maker("nets", graph, dict(B=200, L=5, C=16, D=8, G=16)),
    "dual-large": Maker("nets", dual_encoder, dict(B=128, L=96, D=64, V=250000)),
    "dual-small": Maker("nets", dual_encoder, dict(B=16, L=24, D=16, V=5000)),
    "search": Maker("serving", search, dict(B=1, N=3000, L=48, D=64), trains=False),
}
