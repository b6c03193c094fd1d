"""The porting page against the formulas of the research layers, defects included."""

import pytest
import torch
from torch.testing import assert_close

import qlayers as ql
from qlayers import functional as F
from tests.contract.harness import kets
from tests.contract.kinds import positive
from tests.contract.textbook import kron, outer, unit
from tests.docs.pages import run_page

B, L, D, K = 2, 6, 4, 5
from_dense, as_complex = ql.DensityMatrix.from_dense, torch.view_as_complex


@pytest.fixture(scope="module")
def page():
    return run_page("porting.md")


def mixture(states, weights):
    return (weights[..., None, None] * outer(states)).sum(-3)


def old_measurement(rho, kernel):
    vectors = as_complex(kernel)
    return torch.einsum("ki,...ij,kj->...k", vectors, rho, vectors.conj()).real


def unitary():
    return torch.linalg.qr(kets(D, D)).Q.contiguous()


def test_embeddings(page):
    amplitude, phase, ids = torch.rand(9, D), torch.randn(9, D), torch.randint(9, (B, L))
    layer = page.load_embedding({"amplitude_embed.weight": amplitude, "phase_embed.weight": phase})
    assert_close(layer(ids), torch.complex(amplitude * phase.cos(), amplitude * phase.sin())[ids])
    table = torch.randn(9, D)
    start = table.abs() * torch.exp(1j * torch.pi * (1 - table.sign()) / 2)
    assert_close(ql.ComplexEmbedding.from_pretrained(table)(ids), start[ids])
    tables = {"frequency_embedding.weight": amplitude, "phase_embedding.weight": phase}
    expected = torch.stack([t * amplitude[ids[:, t]] + 6.28 * phase[ids[:, t]].sigmoid() for t in range(L)], 1)
    assert_close(page.position_phases(tables, ids, torch.arange(L)), expected)
    one_row = {name: table[:1] for name, table in tables.items()}
    expected = torch.arange(L)[:, None] * amplitude[0] + 6.28 * phase[0].sigmoid()
    assert_close(page.position_phases(one_row, ids, torch.arange(L)), expected.expand(B, L, D))


def test_mixtures(page):
    states, weights = kets(B, L, D), torch.rand(B, L)
    assert_close(page.raw_mixture(states, weights).to_dense(), mixture(states, weights))
    assert_close(page.raw_superposition(states, weights).to_dense(), outer((weights[..., None] * states).sum(1)))
    by_norm = (1e-5 + states.abs().square().sum(-1)).sqrt().softmax(1)
    assert_close(F.mix(states, "norm").to_dense(), mixture(unit(states), by_norm))


def test_modalities():
    states, weights = unit(kets(3, B, L, D)), torch.randn(B, L, 3).softmax(-1)
    outers = [ql.DensityMatrix.from_state(modality) for modality in states]
    assert_close(outers[0].to_dense(), outer(states[0]))
    assert_close(F.mix(F.stack(outers, -1), weights).to_dense(), mixture(states.movedim(0, 2), weights))
    assert_close(F.tensor_product(*states).to_dense(), kron(*states))


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_ngrams(page, n):
    states, vectors, left = kets(B, L, D), unit(kets(K, D)), (n - 1) // 2
    padded = torch.cat([torch.zeros(B, left, D), states, torch.zeros(B, n - 1 - left, D)], 1)
    grams = torch.stack([padded[:, t : t + n] for t in range(L)], 1)
    rho = mixture(unit(grams), grams.norm(dim=-1).softmax(-1))
    traces = rho.diagonal(0, -2, -1).real.sum(-1, keepdim=True)  # below one only where a window holds padding
    expected = old_measurement(rho, torch.view_as_real(vectors)) / traces
    assert_close(page.measure_ngrams(states, vectors.conj(), n), expected)


def test_measurements(page):
    rho, kernel, basis = positive(B, L, D), torch.randn(K, D, 2), torch.view_as_real(unitary())
    for weight, options in ((kernel, {}), (basis, {"orthonormal": True})):
        layer, scale = page.load_measurement(weight, **options)
        assert_close(layer(from_dense(rho)) * scale, old_measurement(rho, weight))
    states, weights = unit(kets(B, L, D)), torch.randn(B, L).softmax(-1)
    layer, scale = page.load_measurement(kernel, conjugate=False)
    expected = (weights[..., None] * (states @ as_complex(kernel).mH).abs().square()).sum(1)
    assert_close(layer(F.mix(states, weights)) * scale, expected)


def test_collapse(page):
    rho, kernel = positive(B, L, D), torch.view_as_real(unitary())
    rows = as_complex(kernel)
    assert_close(page.collapse(from_dense(rho), kernel), (old_measurement(rho, kernel)[..., None] * rows).sum(-2))
    assert_close(page.collapse(rows.conj(), kernel, sample=True), rows)


def test_dense(page):
    real, imaginary, bias, x = torch.randn(K, D), torch.randn(K, D), torch.randn(2 * K), kets(B, D)
    found = page.load_dense({"real_weight": real, "imag_weight": imaginary, "bias": bias})(x)
    assert_close(found.real, x.real @ real.T + x.imag @ imaginary.T + bias[:K])
    assert_close(found.imag, x.imag @ real.T - x.real @ imaginary.T + bias[K:])
    unbiased = page.load_dense({"real_weight": real, "imag_weight": imaginary})
    assert_close(unbiased(x), found - torch.complex(bias[:K], bias[K:]))


def test_recurrent_cell(page):
    for_input, for_memory, logit = unitary(), unitary(), torch.tensor([0.7])
    pairs = {"unitary_x": torch.view_as_real(for_input), "unitary_h": torch.view_as_real(for_memory)}
    inputs, share, expected = F.mix(kets(B, L, 3, D)), logit.sigmoid(), torch.eye(D, dtype=torch.complex64) / D
    found = page.recurrent({**pairs, "Lambda": logit}, from_dense(expected), inputs).to_dense()
    for rho, hidden in zip(inputs.to_dense().unbind(1), found.unbind(1), strict=True):
        expected = share * for_input @ rho @ for_input.mH + (1 - share) * for_memory @ expected @ for_memory.mH
        assert_close(hidden, expected)


def test_attention(page):
    rho, states, weights = positive(B, K, D), unit(kets(B, L, D)), 3 * torch.randn(B, L)
    scores = torch.einsum("bli,btij,blj->btl", states, rho, states.conj()).real * weights[:, None]
    assert_close(page.attend(from_dense(rho), states, weights).to_dense(), mixture(states[:, None], scores.softmax(-1)))


@pytest.mark.parametrize("size", [2, D, 6])
def test_dense_step(page, size):
    rho, matrix, logits = positive(B, D), unitary(), torch.randn(size)
    resized = torch.nn.functional.pad(matrix @ rho @ matrix.mH, (0, size - D, 0, size - D))
    expected = 0.8 * resized / resized.diagonal(0, 1, 2).sum(-1)[:, None, None] + 0.2 * logits.softmax(0).diag()
    assert_close(page.dense_step(from_dense(rho), matrix, logits, 0.8).to_dense(), expected)


def test_activation_and_dropout(page):
    rho = positive(50, D)
    populations = rho.diagonal(0, 1, 2)
    expected = 0.8 * rho + 0.2 * torch.diag_embed((3 * populations.real).softmax(-1))
    assert_close(page.activation(from_dense(rho), 3, 0.8).to_dense(), expected)
    assert_close(page.dephase(from_dense(rho), 0).to_dense(), rho)
    assert_close(page.dephase(from_dense(rho), 1).to_dense(), torch.diag_embed(populations))
    dropped = page.dephase(from_dense(rho), 0.5).to_dense()
    assert (dropped == 0).any()
    assert torch.linalg.eigvalsh(dropped).min() > -1e-6


def test_three_lines_replace_a_torch_layer(page):
    pytest.importorskip("pennylane")
    theirs, x = page.pennylane_layer(qubits=3, layers=2), torch.randn(B, 3)
    ours = page.from_torch_layer(theirs.weights)
    assert_close(ours(x), theirs(x))
    assert_close(*[torch.autograd.grad(layer(x).square().sum(), list(layer.parameters())) for layer in (ours, theirs)])
