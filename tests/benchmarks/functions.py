"""The functions and layers that neither the nine workloads nor the jobs time, each beside a few lines of plain torch.

`FUNCTIONS[name]()` makes a `Job`. Spectra are taken in double precision on both sides.
"""

import functools
import inspect

import torch
import torch.nn.functional as F
from torch import einsum, view_as_complex, view_as_real
from torch.linalg import cholesky, eigvalsh, svdvals

import qlayers as ql
import qlayers.functional as Q
from tests.benchmarks import jobs
from tests.benchmarks.jobs import abs2, gram, gram_schmidt, leaf, matrices, outer, through, unit

dense = ql.DensityMatrix.from_dense
real = functools.partial(leaf, dtype=torch.float32)

# The name of a formula's argument says what it gets. A final 2 marks a second draw of the same kind.
INPUTS = {
    "ket": lambda B, D: leaf(B, D),
    "kets": lambda B, L, D: leaf(B, L, D),
    "pair": lambda B, D, N: leaf(B, D * N),
    "rho": lambda B, D: matrices(B, D=D),
    "rhos": lambda B, L, D: matrices(B, L, D=D),
    "joint": lambda B, D: matrices(B, D=D * D),
    "x": lambda B, L, D: real(B, L, D),
    "scores": lambda B, L: real(B, L),
    "weights": lambda B, L: torch.rand(B, L).add(0.1).requires_grad_(),
    "p": lambda B, G: torch.randn(B, G).softmax(-1).requires_grad_(),
    "angle": lambda G: real(G),
    "mask": lambda B, L: jobs.sentences(B, L, 9) != 0,
    "ids": lambda B, L, V: jobs.sentences(B, L, V),
    "vectors": lambda G, D: leaf(G, D),
    "operators": lambda G, D: matrices(G, D=D),
    "u": lambda D: jobs.isometry(D, D),
    "kraus": lambda K, D: jobs.isometry(K, D, D),
    "eye": lambda D: torch.eye(D),
    "words": lambda V, D: ql.ComplexEmbedding(V, D, padding_idx=0),
    "ordered": lambda V, D: ql.ComplexOrderEmbedding(V, D, padding_idx=0),
    "qubits": lambda B, Q: leaf(B, 2**Q),
    "register": lambda B, Q: matrices(B, D=2**Q),
    "one_qubit": lambda: jobs.isometry(2, 2),
    "two_qubits": lambda: jobs.isometry(4, 4),
    "each_qubit": lambda B: leaf(B, 2, 2),
    "noise": lambda K: jobs.isometry(K, 2, 2),
    "pairs": lambda B, L, D: leaf(B, L, D * D),
    "gate": lambda D: ql.Entanglement(D, D),
    "basis": lambda D: ql.Measurement(D, D, orthonormal=True),
    "products": lambda D, G: ql.Measurement((D, D), G),
    "channel": lambda D, K: ql.Channel(D, D, K),
    "lindblad": lambda D, K: ql.Lindblad(D, K, steps=2),
}
TINY = dict(B=2, L=3, D=4, N=5, G=20, K=2, V=30, Q=3)


def dot(a, b):
    return (view_as_real(a) * view_as_real(b)).sum((-3, -2, -1))


def kron(a, b):
    return (a[..., None] * b[..., None, :]).flatten(-2)


def side(joint):
    return (round(joint.shape[-1] ** 0.5),) * 2


def look_up(words, ids):
    amplitude, phase = F.embedding(ids, words.amplitude, 0), F.embedding(ids, words.phase, 0)
    return torch.complex(amplitude * phase.cos(), amplitude * phase.sin())


def measure_products(products, kets, kets2):
    a, b = view_as_complex(products.weight).chunk(2, 1)
    return abs2(unit(kets) @ unit(a).mH) * abs2(unit(kets2) @ unit(b).mH)


def apply_learned(channel, rho, eye):
    offset = view_as_complex(channel.offset)
    return through(gram_schmidt((offset + eye / len(offset) ** 0.5).flatten(0, 1)).view_as(offset), rho)


def take_steps(lindblad, rho, eye):
    """The same scheme, whose steps are channels."""
    h, jumps = (view_as_complex(x).cdouble().flatten(0, -2) for x in lindblad.parameters())
    t, rotation, decay = lindblad.step_size, -0.5j * (h + h.mH), 0.5 * jumps.mH @ jumps
    half, quarter = torch.linalg.matrix_exp(t / 2 * torch.stack([rotation - decay, rotation / 2]))

    def kraus(no_jump, turn, t):
        rows = torch.cat([no_jump, t**0.5 * jumps @ turn @ torch.linalg.inv(eye + t / 2 * decay)])
        return gram_schmidt(rows).cfloat().unflatten(0, (-1, len(h)))

    whole, rest = kraus(half @ half, quarter @ quarter, t), kraus(half, quarter, t / 2)
    for _ in range(lindblad.steps):
        rho = whole[0] @ rho @ whole[0].mH + through(rest, through(whole[1:], rho))
    return rho


def invert(p, vectors, eye):
    traceless = view_as_real(outer(unit(vectors.cdouble())) - eye.double() / len(eye)).flatten(1)
    entries = (p.double() - 1 / len(eye)) @ torch.linalg.pinv(traceless, atol=1e-5).mT
    return view_as_complex(entries.float().view(-1, *eye.shape, 2)) + eye / len(eye)


def dense_fidelity(rho, rho2):
    """For matrices of full rank only, which qlayers cannot assume."""
    root = cholesky(rho.cdouble())
    return eigvalsh(root.mH @ rho2.cdouble() @ root).sqrt().sum(-1).square().float()


def thin_distance(kets, kets2):
    """In the span of the kets, whose Gram matrix gives their coordinates there."""
    rows = unit(torch.cat([kets, kets2], 1)).cdouble()
    a, b = cholesky(rows @ rows.mH).chunk(2, 1)
    return eigvalsh(a.mH @ a - b.mH @ b).abs().sum(-1).float() / rows.shape[1]


def look_up_in_order(ordered, ids):
    amplitude, phase, frequency = (F.embedding(ids, table, 0) for table in ordered.parameters())
    angle = (frequency.double() * torch.arange(ids.shape[1])[:, None]).remainder(2 * torch.pi).float() + phase
    return torch.complex(amplitude * angle.cos(), amplitude * angle.sin())


def seeded(function):
    """Both sides then draw the same numbers."""

    @functools.wraps(function)
    def call(*inputs):
        torch.default_generator.manual_seed(0)
        return function(*inputs)

    return call


def wires(state):
    return (2,) * (state.shape[-1].bit_length() - 1)


def on_second_qubit(register, noise):
    blocks = register.view(len(register), 2, 2, -1, 2, 2, register.shape[-1] // 4)
    return einsum("kij,kpq,bajcdqe->baicdpe", noise, noise.conj(), blocks).reshape(register.shape)


def condition_kets(pairs, ket):
    images = einsum("bd,bldc->blc", unit(ket).conj(), unit(pairs).unflatten(-1, side(pairs)))
    return images.mT @ images.conj() / abs2(images).sum((1, 2))[:, None, None]


def condition_matrices(joint, ket):
    ket = unit(ket)
    left = einsum("bicjd,bj->bicd", joint.view(-1, *side(joint), *side(joint)), ket)
    left = einsum("bi,bicd->bcd", ket.conj(), left)
    return left / einsum("bii->b", left).real[:, None, None]


def gram_spectrum(kets):
    rows = unit(kets).cdouble()
    return F.pad(eigvalsh(rows @ rows.mH).float() / rows.shape[1], (rows.shape[2] - rows.shape[1], 0))


def dense_divergence(rho, rho2):
    """For matrices of full rank and distinct eigenvalues only."""
    rho, (values, vectors) = rho.cdouble(), torch.linalg.eigh(rho2.cdouble())
    crossed = ((vectors.conj() * (rho @ vectors)).real.sum(-2) * values.log()).sum(-1)
    return -jobs.shannon(eigvalsh(rho)) - crossed.float()


def dense_information(joint):
    blocks = joint.view(-1, *side(joint), *side(joint))
    a, b, both = (
        jobs.shannon(eigvalsh(x.cdouble())) for x in (einsum("bikjk->bij", blocks), einsum("bkikj->bij", blocks), joint)
    )
    return a + b - both


def dense_negativity(joint):
    transposed = joint.view(-1, *side(joint), *side(joint)).transpose(2, 4).reshape(joint.shape)
    return eigvalsh(transposed.cdouble()).neg().relu().sum(-1).float()


def thin_bures(kets, kets2):
    return (2 - 2 * svdvals(unit(kets.cdouble()) @ unit(kets2.cdouble()).mH).mean(-1)).sqrt().float()


def dense_bures(rho, rho2):
    root = cholesky(rho.cdouble())
    return (2 - 2 * eigvalsh(root.mH @ rho2.cdouble() @ root).sqrt().sum(-1)).sqrt().float()


HALVES = {f"side-{D * D}": dict(B=B, D=D) for B, D in ((512, 2), (128, 4), (16, 8))}
QUBITS = {"18-qubits": dict(B=1, Q=18), "6-qubits": dict(B=1024, Q=6)}
SIDES = {f"side-{D}": dict(B=B, D=D, N=D) for B, D in ((512, 8), (64, 32), (16, 64), (4, 128))}
THIN = {"thin": dict(B=32, L=8, D=1024)}
TOKENS, MATRICES = dict(B=64, L=64, D=128), dict(B=256, D=64)

# Name: qlayers, plain torch, and the large sizes, or several by name. Both formulas get the second one's arguments.
TABLE = {
    "unit": (lambda kets: Q.unit(kets), lambda kets: unit(kets), TOKENS),
    "polar": (Q.polar, lambda x, x2: torch.complex(x * x2.cos(), x * x2.sin()), TOKENS),
    "Superposition": (
        lambda kets, weights: ql.Superposition()(kets, weights=weights),
        lambda kets, weights: unit((weights[..., None] * unit(kets)).sum(1)),
        TOKENS,
    ),
    "masked_softmax": (
        Q.masked_softmax,
        lambda scores, mask: scores.masked_fill(~mask, -torch.inf).softmax(-1),
        dict(B=4096, L=128),
    ),
    "masked_max": (Q.masked_max, lambda x, mask: x.masked_fill(~mask[..., None], -torch.inf).amax(1), TOKENS),
    "interfere": (
        Q.interfere,
        lambda p, p2, angle: F.normalize((p + p2) / 2 + (p * p2).sqrt() * angle.cos(), p=1, dim=-1),
        dict(B=4096, G=64),
    ),
    "ComplexEmbedding": (lambda words, ids: words(ids), look_up, TOKENS | dict(V=8000)),
    "tensor_product-kets": (
        lambda a, b: Q.tensor_product(a, b).to_dense(),
        lambda ket, ket2: kron(ket, ket2),
        dict(B=1024, D=32),
    ),
    "tensor_product-dense": (
        lambda a, b: Q.tensor_product(dense(a), dense(b)).to_dense(),
        lambda rho, rho2: (rho[:, :, None, :, None] * rho2[:, None, :, None]).flatten(3).flatten(1, 2),
        dict(B=256, D=8),
    ),
    "Entanglement": (
        lambda gate, a, b: gate(a, b).to_dense(),
        lambda gate, ket, ket2: unit(kron(ket, ket2) * view_as_complex(gate.weight).flatten()),
        dict(B=512, D=32),
    ),
    "from_state": (
        lambda ket: ql.DensityMatrix.from_state(ket).to_dense(),
        lambda ket: outer(unit(ket)),
        MATRICES,
    ),
    "Mixture-dense": (
        lambda rhos, weights: ql.Mixture()(dense(rhos), weights).to_dense(),
        lambda rhos, weights: (lambda r: r / einsum("bii->b", r).real[:, None, None])(
            einsum("bl,blij->bij", weights + 0j, rhos)
        ),
        dict(B=64, L=16, D=32),
    ),
    "stack-mixtures": (
        lambda a, b, vectors: Q.measure(Q.stack([Q.mix(a), Q.mix(b)], 1), vectors),
        lambda kets, kets2, vectors: abs2(unit(torch.stack([kets, kets2], 1)) @ unit(vectors).mH).mean(2),
        dict(B=64, L=16, D=128, G=64),
    ),
    "stack-dense": (
        lambda a, b: Q.stack([dense(a), dense(b)], 1).to_dense(),
        lambda rho, rho2: torch.stack([rho, rho2], 1),
        dict(B=128, D=64),
    ),
    "sum-mixtures": (
        lambda a, b, vectors: Q.measure(0.7 * Q.mix(a) + 0.3 * Q.mix(b), vectors),
        lambda kets, kets2, vectors: sum(
            share * abs2(unit(each) @ unit(vectors).mH).mean(1) for share, each in ((0.7, kets), (0.3, kets2))
        ),
        dict(B=64, L=16, D=128, G=64),
    ),
    "sum-dense": (
        lambda a, b: (0.7 * dense(a) + 0.3 * dense(b)).to_dense(),
        lambda rho, rho2: 0.7 * rho + 0.3 * rho2,
        MATRICES,
    ),
    "over-trace": (
        lambda rho: (dense(rho) / dense(rho).trace()).to_dense(),
        lambda rho: rho * einsum("bii->b", rho).real.reciprocal()[:, None, None],
        MATRICES,
    ),
    "expectation-mixtures": (
        lambda kets, operators: Q.expectation(Q.mix(kets), operators),
        lambda kets, operators: view_as_real(gram(kets)).flatten(1) @ view_as_real(operators).flatten(1).T,
        dict(B=128, L=32, D=64, G=16),
    ),
    "expectation-dense": (
        lambda rho, operators: Q.expectation(dense(rho), operators),
        lambda rho, operators: view_as_real(rho).flatten(1) @ view_as_real(operators).flatten(1).T,
        MATRICES | dict(G=64),
    ),
    "overlap-kets": (
        Q.overlap,
        lambda ket, ket2: abs2(torch.linalg.vecdot(unit(ket), unit(ket2))),
        dict(B=2048, D=128),
    ),
    "overlap-mixtures": (
        lambda a, b: Q.overlap(Q.mix(a), Q.mix(b)),
        lambda kets, kets2: abs2(unit(kets) @ unit(kets2).mH).mean((1, 2)),
        dict(B=128, L=16, D=128),
    ),
    "overlap-dense": (lambda a, b: Q.overlap(dense(a), dense(b)), lambda rho, rho2: dot(rho, rho2), MATRICES),
    "purity-mixtures": (
        lambda kets: Q.purity(Q.mix(kets)),
        lambda kets: (lambda k: abs2(k @ k.mH).mean((1, 2)))(unit(kets)),
        dict(B=128, L=16, D=128),
    ),
    "purity-dense": (lambda rho: Q.purity(dense(rho)), lambda rho: dot(rho, rho), MATRICES),
    "partial_trace-kets": (
        lambda pair, eye: Q.partial_trace(pair, (len(eye), pair.shape[1] // len(eye)), 0).to_dense(),
        lambda pair, eye: (lambda m: m @ m.mH)(unit(pair).unflatten(1, (len(eye), -1))),
        dict(B=1024, D=16, N=16),
    ),
    "partial_trace-dense": (
        lambda joint: Q.partial_trace(dense(joint), side(joint), 0).to_dense(),
        lambda joint: einsum("bikjk->bij", joint.view(-1, *side(joint), *side(joint))),
        dict(B=256, D=8),
    ),
    "evolve-kets": (Q.evolve, lambda kets, u: kets @ u.mT, TOKENS),
    "evolve-dense": (
        lambda rho, u: Q.evolve(dense(rho), u).to_dense(),
        lambda rho, u: u @ rho @ u.mH,
        dict(B=64, D=64),
    ),
    "apply_channel-mixtures": (
        lambda kets, kraus, vectors: Q.measure(Q.apply_channel(Q.mix(kets), kraus), vectors),
        lambda kets, kraus, vectors: (
            abs2(einsum("bld,kgd->blkg", unit(kets), unit(vectors).conj() @ kraus)).sum(2).mean(1)
        ),
        dict(B=64, L=16, D=64, K=4, G=32),
    ),
    "Channel": (lambda channel, rho, _: channel(dense(rho)).to_dense(), apply_learned, dict(B=64, D=32, K=4)),
    "Lindblad": (lambda lindblad, rho, _: lindblad(dense(rho)).to_dense(), take_steps, dict(B=32, D=32, K=2)),
    "Measurement-orthonormal": (
        lambda basis, kets, _: basis(Q.mix(kets)),
        lambda basis, kets, eye: abs2(unit(kets) @ gram_schmidt(view_as_complex(basis.offset).mT + eye).conj()).mean(1),
        dict(B=64, L=16, D=128),
    ),
    "Measurement-products": (
        lambda products, a, b: products(Q.tensor_product(a, b)),
        measure_products,
        dict(B=64, L=32, D=32, G=128),
    ),
    "estimate_state": (lambda p, v, _: Q.estimate_state(p, v).to_dense(), invert, dict(B=1024, D=8, G=128)),
    "entropy-dense": (lambda rho: Q.entropy(dense(rho)), lambda rho: jobs.shannon(eigvalsh(rho.cdouble())), SIDES),
    "entropy-mixtures": (
        lambda kets: Q.entropy(Q.mix(kets)),
        lambda kets: jobs.entropy_of_rows(unit(kets), 1 / kets.shape[1]),
        THIN | {"long": dict(B=32, L=1024, D=8)},
    ),
    "entanglement_entropy": (
        lambda pair, eye: Q.entanglement_entropy(pair, (len(eye), pair.shape[1] // len(eye))),
        lambda pair, eye: jobs.entropy_of_rows(unit(pair).unflatten(1, (len(eye), -1))),
        SIDES | {"thin": dict(B=32, D=8, N=1024)},
    ),
    "fidelity-dense": (lambda a, b: Q.fidelity(dense(a), dense(b)), dense_fidelity, SIDES),
    "fidelity-mixtures": (
        lambda a, b: Q.fidelity(Q.mix(a), Q.mix(b)),
        lambda kets, kets2: svdvals((unit(kets) @ unit(kets2).mH).cdouble()).mean(-1).square().float(),
        THIN,
    ),
    "trace_distance-dense": (
        lambda a, b: Q.trace_distance(dense(a), dense(b)),
        lambda rho, rho2: eigvalsh((rho - rho2).cdouble()).abs().sum(-1).float() / 2,
        SIDES,
    ),
    "trace_distance-mixtures": (
        lambda a, b: Q.trace_distance(Q.mix(a), Q.mix(b)),
        thin_distance,
        THIN | {"tiny": dict(B=2, L=2, D=5)},  # the span must be smaller than the space
    ),
    "bures_distance-dense": (lambda a, b: Q.bures_distance(dense(a), dense(b)), dense_bures, SIDES),
    "bures_distance-mixtures": (lambda a, b: Q.bures_distance(Q.mix(a), Q.mix(b)), thin_bures, THIN),
    "bures_distance-kets": (
        Q.bures_distance,
        lambda ket, ket2: (2 - 2 * torch.linalg.vecdot(unit(ket.cdouble()), unit(ket2.cdouble())).abs()).sqrt().float(),
        dict(B=2048, D=128),
    ),
    "eigenvalues-dense": (lambda rho: Q.eigenvalues(dense(rho)), lambda rho: eigvalsh(rho.cdouble()).float(), SIDES),
    "eigenvalues-mixtures": (lambda kets: Q.eigenvalues(Q.mix(kets)), gram_spectrum, THIN),
    "relative_entropy": (lambda a, b: Q.relative_entropy(dense(a), dense(b)), dense_divergence, SIDES),
    "mutual_information": (lambda joint: Q.mutual_information(dense(joint), side(joint)), dense_information, HALVES),
    "negativity-dense": (
        lambda pairs: Q.negativity(dense(gram(pairs)), side(pairs)),
        lambda pairs: dense_negativity(gram(pairs)),
        {name: sizes | {"L": 2} for name, sizes in HALVES.items()},  # a state of full rank is seldom entangled
    ),
    "negativity-kets": (
        lambda pair, eye: Q.negativity(pair, (len(eye), pair.shape[1] // len(eye))),
        lambda pair, eye: (svdvals(unit(pair).unflatten(1, (len(eye), -1)).cdouble()).sum(-1).square().float() - 1) / 2,
        SIDES,
    ),
    "from_factors": (
        lambda kets: ql.DensityMatrix.from_factors(kets).to_dense(),
        lambda kets: kets.mT @ kets.conj(),
        dict(B=128, L=16, D=64),
    ),
    "product-mixtures": (
        lambda a, b: Q.product(Q.mix(a), Q.mix(b)),
        lambda kets, kets2: (lambda x, y: x.mT @ (x.conj() @ y.mT / x.shape[1] ** 2 @ y.conj()))(
            unit(kets), unit(kets2)
        ),
        dict(B=64, L=16, D=128),
    ),
    "product-real": (
        lambda a, b: Q.product(Q.mix(a), Q.mix(b)),
        lambda x, x2: (lambda x, y: x.mT @ (x @ y.mT / x.shape[1] ** 2 @ y))(
            F.normalize(x, dim=-1), F.normalize(x2, dim=-1)
        ).cfloat(),
        dict(B=64, L=30, D=50),
    ),
    "product-dense": (lambda a, b: Q.product(dense(a), dense(b)), lambda rho, rho2: rho @ rho2, MATRICES),
    "diagonal-mixtures": (
        lambda a, b: Q.product(Q.mix(a), Q.mix(b), True),
        lambda kets, kets2: (lambda x, y: (x * (x.conj() @ y.mT @ y.conj())).mean(1) / y.shape[1])(
            unit(kets), unit(kets2)
        ),
        dict(B=128, L=16, D=128),
    ),
    "diagonal-dense": (
        lambda a, b: Q.product(dense(a), dense(b), True),
        lambda rho, rho2: (rho * rho2.conj()).sum(-1),
        MATRICES,
    ),
    "condition-mixtures": (
        lambda pairs, ket: Q.condition(Q.mix(pairs), ket, side(pairs), 0)[0].to_dense(),
        condition_kets,
        dict(B=256, L=8, D=16),
    ),
    "condition-dense": (
        lambda joint, ket: Q.condition(dense(joint), ket, side(joint), 0)[0].to_dense(),
        condition_matrices,
        dict(B=256, D=8),
    ),
    "evolve-first-qubit": (
        lambda x, u: Q.evolve(x, u, dims=wires(x), on=0),
        lambda qubits, one_qubit: (one_qubit @ qubits.unflatten(1, (2, -1))).flatten(1),
        QUBITS,
    ),
    "evolve-last-qubit": (
        lambda x, u: Q.evolve(x, u, dims=wires(x), on=-1),
        lambda qubits, one_qubit: (qubits.view(-1, 2) @ one_qubit.mT).view_as(qubits),
        QUBITS,
    ),
    "evolve-two-qubits": (
        lambda x, u: Q.evolve(x, u, dims=wires(x), on=(-2, 0)),
        lambda qubits, two_qubits: einsum(
            "ijkl,blgkc->bjgic", two_qubits.view(2, 2, 2, 2), qubits.view(len(qubits), 2, -1, 2, 2)
        ).flatten(1),
        QUBITS,
    ),
    "evolve-each-qubit": (
        lambda x, u: Q.evolve(x, u, dims=wires(x), on=1),
        lambda qubits, each_qubit: einsum("bij,bajc->baic", each_qubit, qubits.view(len(qubits), 2, 2, -1)).flatten(1),
        QUBITS,
    ),
    "apply_channel-qubit": (
        lambda rho, kraus: Q.apply_channel(dense(rho), kraus, dims=wires(rho), on=1).to_dense(),
        on_second_qubit,
        dict(B=16, Q=7, K=4),
    ),
    "ComplexOrderEmbedding": (lambda ordered, ids: ordered(ids), look_up_in_order, TOKENS | dict(V=8000)),
    "KetDropout": (
        seeded(ql.KetDropout(0.1).forward),
        seeded(lambda kets: kets * ((torch.rand(kets.shape) + 0.9).floor() / 0.9)),
        TOKENS,
    ),
}


def _arguments(function):
    return inspect.signature(function).parameters


def _maker(ours, plain, sizes):
    kinds = [INPUTS[name.removesuffix("2")] for name in _arguments(plain)]

    def make(**sizes):
        inputs = [kind(*(sizes[axis] for axis in _arguments(kind))) for kind in kinds]
        tensors = [x for each in inputs for x in ([each] if torch.is_tensor(each) else each.parameters())]
        leaves = [x for x in tensors if x.requires_grad]
        return jobs.Job(leaves, functools.partial(ours, *inputs), {"plain": functools.partial(plain, *inputs)})

    used = {axis for kind in kinds for axis in _arguments(kind)}
    return jobs.Maker("functions", make, {axis: size for axis, size in sizes.items() if axis in used})


FUNCTIONS = {
    f"{name}-{label}": _maker(ours, plain, sizes)
    for name, (ours, plain, large) in TABLE.items()
    for label, sizes in ({"tiny": TINY} | ({"large": large} if "B" in large else large)).items()
}
