import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.docs.pages import run_page


def test_states():
    assert run_page("states.md").joint.shape == (2, 2**24, 2**24)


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
