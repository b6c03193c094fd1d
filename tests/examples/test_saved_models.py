"""Models that release 0.1.0 saved must load, and give the same outputs, in every later release. Never rewrite one.

Each was trained on made-up words and written by its example's `--save`, and the `.jsonl` of its name holds that
release's outputs. To keep them small, the encoder is a random BERT and QPIN has 16 measurements.

Commit 48725fe wrote `qpin-tuned`, which has format 2, and `qpin-two-bobs`, which takes "Bob" and "bob" for two people.
Commit 1a637ce wrote the others.
"""

import json
import shutil
from pathlib import Path
from unicodedata import normalize

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples.qpin.command import main

SAVED = Path(__file__).with_name("release-0.1.0")
INPUTS = {
    "qpin-mixture": "dialogues.jsonl",
    "qpin-product": "dialogues.jsonl",
    "qpin-tuned": "dialogues.jsonl",
    "qpin-two-bobs": "two-bobs.jsonl",
}


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("form", ["NFD", "NFC"])  # the first two models know a speaker in NFD
@pytest.mark.parametrize(("name", "inputs"), INPUTS.items())
def test_qpin(name, inputs, form, tmp_path, monkeypatch):
    monkeypatch.setattr("examples.common.features.fast_dtype", lambda device: torch.float32)  # on any hardware
    lines = (json.dumps(row, ensure_ascii=False) for row in rows(SAVED / inputs))
    (tmp_path / "new.jsonl").write_text(normalize(form, "\n".join(lines)), encoding="utf-8")
    files = {
        "model": SAVED / f"{name}.safetensors",
        "encoder": SAVED / "encoder",
        "predict": tmp_path / "new.jsonl",
        "output": tmp_path / "labels.jsonl",
    }
    main([f"--{option}={path}" for option, path in files.items()])
    for answer, stored in zip(rows(files["output"]), rows(SAVED / f"{name}.jsonl"), strict=True):
        assert answer == stored | {"probabilities": pytest.approx(stored["probabilities"], abs=3e-4)}


def test_transformers_head():
    from transformers import AutoTokenizer

    from examples.transformers_head import BertWithMeasurement

    folder, stored = SAVED / "transformers_head", rows(SAVED / "transformers_head.jsonl")
    model, loading = BertWithMeasurement.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    batch = AutoTokenizer.from_pretrained(folder)(
        [row["utterance"] for row in stored], padding=True, return_tensors="pt"
    )
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    torch.testing.assert_close(logits, torch.tensor([row["logits"] for row in stored]), rtol=0, atol=1e-4)


def test_qpin_with_an_encoder_that_has_no_pooler(tmp_path):
    """As RoBERTa comes. The stored hash is then of a pooler that the encoder never had."""
    path = shutil.copytree(SAVED / "encoder", tmp_path / "encoder") / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "pooler" not in name}, path)
    files = SAVED / "qpin-mixture.safetensors", path.parent, SAVED / "dialogues.jsonl", tmp_path / "labels.jsonl"
    main([f"--{option}={file}" for option, file in zip(("model", "encoder", "predict", "output"), files, strict=True)])
    assert [row["label"] for row in rows(files[-1])] == [row["label"] for row in rows(SAVED / "qpin-mixture.jsonl")]


def answers(folder, name, dialogues):
    (folder / "new.jsonl").write_text("\n".join(map(json.dumps, dialogues)))
    files = SAVED / f"{name}.safetensors", SAVED / "encoder", folder / "new.jsonl", folder / "labels.jsonl"
    main([f"--{option}={file}" for option, file in zip(("model", "encoder", "predict", "output"), files, strict=True)])
    return [pytest.approx(row["probabilities"], abs=3e-4) for row in rows(files[-1])]


@pytest.mark.parametrize("name", ["qpin-mixture", "qpin-tuned"])
def test_a_known_speaker_in_another_case_is_no_stranger(name, tmp_path, monkeypatch):
    monkeypatch.setattr("examples.common.features.fast_dtype", lambda device: torch.float32)
    dialogues = rows(SAVED / "dialogues.jsonl")[:6]
    for row in dialogues:
        row |= {"speaker": row["speaker"].lower(), "context_speakers": [*map(str.upper, row["context_speakers"])]}
    assert [row["probabilities"] for row in rows(SAVED / f"{name}.jsonl")[:6]] == answers(tmp_path, name, dialogues)


def test_a_third_spelling_is_the_first_that_the_model_knows(tmp_path, monkeypatch):
    monkeypatch.setattr("examples.common.features.fast_dtype", lambda device: torch.float32)
    bob, stored = rows(SAVED / "two-bobs.jsonl")[0], rows(SAVED / "qpin-two-bobs.jsonl")[0]
    assert [stored["probabilities"]] == answers(tmp_path, "qpin-two-bobs", [bob | {"speaker": "BOB"}])


def test_spellings_in_training_are_one_speaker(tmp_path):
    """The encoder is cased, so the model must also encode the one spelling that it saves."""
    saved = []
    for odd in ("Bob", "bob"):
        names = [odd, "Ann", "Bob", "Ann", "Bob", "Ann"]
        (tmp_path / "a.csv").write_text("text,label,speaker\n" + "".join(f"ab,{x[0].upper()},{x}\n" for x in names))
        (tmp_path / "b.csv").write_text("text,label,speaker\n" + f"ab,B,{odd}\n" * 9 + "ab,A,Ann")
        files = {"train": "a.csv", "test": "b.csv", "save": f"{len(saved)}.safetensors"}
        options = [f"--{option}={tmp_path / name}" for option, name in files.items()]
        main([*options, f"--encoder={SAVED / 'encoder'}", "--speakers=both", "--epochs=2"])
        saved.append(load_file(tmp_path / files["save"]))
    torch.testing.assert_close(*saved)
