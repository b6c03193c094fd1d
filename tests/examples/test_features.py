import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.common.cli import InputError
from examples.common.features import TextEncoder, cached

CPU = torch.device("cpu")
TEXTS = ["oh great", "no", "so very kind of you", "ok"]


def test_features_are_the_models_own(tiny_encoder):
    from transformers import AutoModel

    encoder = TextEncoder(tiny_encoder, CPU, layer=1)
    features = encoder(TEXTS)
    batch = encoder.tokenizer(TEXTS, padding=True, return_tensors="pt")
    expected = AutoModel.from_pretrained(tiny_encoder)(**batch, output_hidden_states=True).hidden_states[1]
    vectors, ids, mask = features.pad(torch.arange(4))
    assert len(features.vectors) == batch["attention_mask"].sum()
    assert torch.equal(ids, batch["input_ids"]) and torch.equal(mask, batch["attention_mask"].bool())
    assert torch.cosine_similarity(vectors[mask], expected[mask]).min() > 0.999
    torch.testing.assert_close(features.mean()[1], vectors[1, mask[1]].mean(0))


def test_only_the_same_input_hits_the_cache(tiny_encoder, tmp_path, cache):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")

    def entries_after(texts, name=tiny_encoder, **options):
        TextEncoder(str(name), CPU, **options)(texts)
        return len(list(cache.rglob("*.safetensors")))

    assert entries_after(TEXTS) == entries_after(TEXTS) == entries_after(TEXTS, folder) == 1
    assert entries_after([*TEXTS[:3], "ko"]) == 2
    assert entries_after(TEXTS, layer=1) == 3
    assert entries_after(TEXTS, max_length=4) == 4
    weights = {name: 2 * weight for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    assert entries_after(TEXTS, folder) == 5


def test_the_cache_computes_once_and_heals(cache):
    calls = []

    def compute():
        calls.append(1)
        return {"x": torch.arange(3)}

    key = ["numbers", torch.ones(2)]
    assert cached(key, compute)["x"].tolist() == cached(key, compute)["x"].tolist() == [0, 1, 2]
    assert len(calls) == 1
    next(cache.rglob("*.safetensors")).write_bytes(b"cut short")
    assert cached(key, compute)["x"].tolist() == [0, 1, 2]
    assert len(calls) == 2
    path = next(cache.rglob("*.safetensors"))
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")  # still a well-formed file
    assert cached(key, compute)["x"].tolist() == cached(key, compute)["x"].tolist() == [0, 1, 2]
    assert len(calls) == 3


def test_bad_encoders_are_refused(tiny_encoder, tmp_path):
    with pytest.raises(InputError, match=r"2 layers.*layer 9"):
        TextEncoder(tiny_encoder, CPU, layer=9)
    with pytest.raises(InputError, match=tmp_path.name):
        TextEncoder(str(tmp_path), CPU)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_damaged_encoder_is_named(tiny_encoder, tmp_path, name):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(InputError, match="copy"):
        TextEncoder(str(folder), CPU)


def test_an_encoder_without_a_pooler_keeps_its_identity(tiny_encoder, tmp_path):
    """As RoBERTa comes. A random pooler made its saved models refuse it."""
    path = shutil.copytree(tiny_encoder, tmp_path / "copy") / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "pooler" not in name}, path)
    assert TextEncoder(str(path.parent), CPU).identity == TextEncoder(str(path.parent), CPU).identity
