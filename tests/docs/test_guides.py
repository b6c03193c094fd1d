import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from qlayers import functional as F
from qlayers.runtime.record import OPERATIONS
from tests.contract.harness import kets
from tests.docs.pages import run_page


def test_states():
    assert run_page("states.md").joint.shape == (2, 2**24, 2**24)


def test_the_lindblad_scheme_is_the_one_that_the_page_states():
    matrix, jumps, ket = [kets(*shape).to(torch.complex128) for shape in ((3, 3), (2, 3, 3), (3,))]
    hamiltonian, decay = matrix + matrix.mH, (jumps.mH @ jumps).sum(0) / 2

    def operators(time):
        midpoint = torch.matrix_exp(-0.5j * time * hamiltonian) @ (torch.eye(3) + time * decay / 2).inverse()
        no_jump = torch.matrix_exp(-time * (1j * hamiltonian + decay))
        q, r = torch.linalg.qr(torch.cat([no_jump, *(time**0.5 * jumps @ midpoint)]))
        return (q * r.diagonal().sgn()).view(3, 3, 3)

    whole, half, rho = operators(0.3), operators(0.15), torch.outer(ket, ket.conj()) / ket.norm() ** 2
    jumped = (whole[1:] @ rho @ whole[1:].mH).sum(0)
    expected = whole[0] @ rho @ whole[0].mH + (half @ jumped @ half.mH).sum(0)
    assert_close(F.lindblad_step(ket, hamiltonian, jumps, 0.3).to_dense(), expected)


def test_spectra():
    assert run_page("spectra.md").tokens.grad.isfinite().all()


def test_blocks():
    page = run_page("blocks.md")
    assert (page.mixed.shape, page.features.shape, page.continuation.shape) == ((8, 20, 16, 16), (8, 32), (8, 10))


def test_torch():
    assert run_page("torch.md").loss.isfinite()


def test_checkpoints(tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    page, ids = run_page("checkpoints.md"), torch.randint(1000, (2, 5))
    assert torch.equal(page.loaded(ids), page.trained(ids))


def test_the_links_of_the_contributing_page_compose():
    try:
        page = run_page("contributing.md")
    finally:
        OPERATIONS.pop("squared_moduli", None)  # other tests go through all records
    tokens, vectors, mask = kets(4, 6, 3, 8).requires_grad_(), kets(5, 8), torch.rand(6, 4) > 0.3
    mask[:, 0] = True
    dense = torch.diag_embed(F.mix(tokens).to_dense().diagonal(0, -2, -1)).transpose(0, 1)
    dense = (mask[..., None, None] * dense).sum(1) / mask.sum(1)[:, None, None]
    unit = F.unit(vectors)
    expected = torch.einsum("gi,bij,gj->bg", unit.conj(), dense, unit).real
    found = F.measure(F.mix(page.swap_axes(page.dephase(F.mix(tokens))), mask=mask), vectors)
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(x.square().sum(), tokens) for x in (found, expected)])


def test_circuits():
    page = run_page("circuits.md")
    assert (page.logits.shape, page.readings.shape, page.sentences.shape) == ((32, 2), (32, 20, 6), (32, 3))


@pytest.fixture(scope="module")
def tutorial():
    return run_page("tutorial.md")


def test_tutorial(tutorial):
    assert tutorial.accuracy > 0.95
    assert not tutorial.entropy[tutorial.words == 0].any()
    assert 0 < tutorial.entropy.max() <= math.log(3)


def test_vectors_of_gensim_keep_their_ids(tutorial):
    keyed = type("KeyedVectors", (), {"vectors": np.random.default_rng(0).normal(size=(5, 4)).astype("float32")})
    net = tutorial.from_gensim(keyed)
    assert_close(net[0].amplitude[:5], torch.from_numpy(keyed.vectors))
    assert_close(net(torch.tensor([[0, 4, 5]])), net(torch.tensor([[0, 4]])))


def test_the_table_of_a_transformers_model(tutorial):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 4}
    model = transformers.BertModel(transformers.BertConfig(**sizes))
    net = tutorial.from_transformers(model)
    assert_close(net[0].amplitude, model.embeddings.word_embeddings.weight)
    assert_close(net(torch.tensor([[3, 4, 0]])), net(torch.tensor([[3, 4]])))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_serving(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    page = run_page("serving.md")
    assert_close(torch.from_numpy(page.outputs), page.net(torch.tensor([[5, 7, 0]])))
    assert [file.name for file in tmp_path.iterdir()] == ["net.onnx"]
