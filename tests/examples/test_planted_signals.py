"""Each command learns, from files in its data set's format whose labels are planted in one kind of input.

The quick parts of most real sets are too thin to learn from. The encoders here are tiny and random.
"""

import io
import json
import random
import zipfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from examples import cesta, cnm, humour, incongruity, qmf, qmn, qmnn, qpdn, qpm, qsann
from examples.datasets.meld import EMOTIONS, SENTIMENTS
from examples.efnn import command as efnn


def filler():
    return " ".join(random.choices("mnopqrstuv", k=3))


def cued(label):
    return f"{'abcdef'[label]} {filler()} {'abcdef'[label]}"


def labels(count, classes):
    return random.choices(range(classes), k=count)


def write(path, lines):
    path.write_text("\n".join(lines))


def cr(folder):
    for label, name in enumerate(["custrev.neg", "custrev.pos"]):
        write(folder / name, [cued(label) for _ in range(150)])


def wikiqa(folder):
    """A question about a wants an answer about d, and so on: words in common do not help."""
    for name in ("train.txt", "dev.txt", "test.txt"):
        questions = [(cued(topic), topic) for topic in labels(64 if name == "train.txt" else 16, 3)]
        write(folder / name, [f"{q}\t{cued(3 + a)}\t{int(a == topic)}" for q, topic in questions for a in range(3)])


def meld(folder):
    for name, count in [("train", 192), ("dev", 24), ("test", 24)]:
        turns = enumerate(labels(count, 3))
        rows = [f"{cued(y)},{'AB'[t % 2]},{EMOTIONS[y]},{SENTIMENTS[y]},{t // 3},{t % 3}" for t, y in turns]
        write(folder / f"{name}_sent_emo.csv", ["Utterance,Speaker,Emotion,Sentiment,Dialogue_ID,Utterance_ID", *rows])


def dailydialog(folder):
    for name, count in [("train", 64), ("validation", 8), ("test", 8)]:
        dialogues = [labels(3, 3) for _ in range(count)]
        with zipfile.ZipFile(folder / f"{name}.zip", "w") as archive:
            texts = ["".join(f"{cued(y)} __eou__ " for y in turns) for turns in dialogues]
            archive.writestr(f"{name}/dialogues_{name}.txt", "\n".join(texts))
            archive.writestr(
                f"{name}/dialogues_emotion_{name}.txt", "\n".join(" ".join(map(str, d)) for d in dialogues)
            )


def mustard_pp(folder):
    """Sarcasm shows in the utterance, and sentiment in its context."""
    scenes = enumerate(zip(labels(240, 2), labels(240, 3), strict=True))
    rows = [f"{at},{cued(2 + mood)},A,,\n{at},{cued(wry)},B,{wry},{4 + mood}" for at, (wry, mood) in scenes]
    write(folder / "mustard++_text.csv", ["SCENE,SENTENCE,SPEAKER,Sarcasm,Valence", *rows])


def mvsa_single(folder):
    """Only the picture's colour tells."""
    moods = labels(100, 3)
    write(folder / "train.txt", ["guid,tag", *(f"{guid},{SENTIMENTS[mood]}" for guid, mood in enumerate(moods))])
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        for guid, mood in enumerate(moods):
            Image.new("RGB", (4, 4), ["red", "lime", "blue"][mood]).save(picture := io.BytesIO(), "JPEG")
            archive.writestr(f"data/{guid}.jpg", picture.getvalue())
            archive.writestr(f"data/{guid}.txt", filler())


def cai2019(folder):
    """Only the picture's attribute words tell."""
    wry = labels(176, 2)
    for name, rows in [("train.txt", range(128)), ("valid2.txt", range(128, 152)), ("test2.txt", range(152, 176))]:
        write(folder / name, [repr([str(row), f"{filler()} # z", wry[row]]) for row in rows])
    write(folder / "extract_all", [repr([str(row), *cued(y).split()]) for row, y in enumerate(wry)])


def mosi_words(folder):
    """Only the sound tells."""
    scores = torch.randn(200).sign()
    np.savez(
        folder / "valid_word_aligned.npz",
        segment=[f"video{row // 20}[{row}]" for row in range(200)],
        label=scores,
        length=[3] * 200,
        words=" ".join(filler() for _ in scores).split(),
        visual=torch.randn(600, 2),
        acoustic=scores.repeat_interleave(3)[:, None] + torch.randn(600, 4) / 3,
    )


def hahackathon(folder):
    for name in ("hahackathon_train.csv", "dev.csv", "gold-test-27446.csv"):
        write(folder / name, ["text,is_humor", *(f"{filler()}? {cued(y).upper()},{y}" for y in labels(30, 2))])


@pytest.fixture(autouse=True)
def seeded_words(monkeypatch):
    random.seed(0)
    monkeypatch.setattr("examples.common.opinions.WORD_DIM", 8)


def shrink_resnet(monkeypatch):
    resnet = transformers.ResNetForImageClassification
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, layer_type="basic")
    tiny = resnet(config)
    for _ in range(20):  # fills batch norm's statistics, without which all colours look alike
        tiny(torch.randn(16, 3, 1, 1).expand(-1, -1, 8, 8))
    monkeypatch.setattr(resnet, "from_pretrained", lambda name: tiny)


@pytest.mark.parametrize(
    ("example", "make", "options"),
    [
        (qpdn, cr, "--dataset cr --dim 8 --operators 16 --quick --epochs 30"),
        (qsann, cr, "--dataset cr --qubits 2 --quick --epochs 20"),
        (cnm, wikiqa, "--dataset wikiqa --dim 8 --operators 16 --epochs 30"),
        (qmnn, meld, "--dataset meld --epochs 15"),
        (qmn, meld, "--dataset meld --epochs 10"),
        (qmn, mvsa_single, "--dataset mvsa_single --quick --epochs 35"),
        (qpm, mustard_pp, "--dataset mustard_pp --quick --epochs 40"),
        (qpm, mvsa_single, "--dataset mvsa_single --quick --epochs 20"),
        (qmf, mosi_words, "--dataset mosi-words --quick --epochs 10"),
        (efnn, mosi_words, "--dataset mosi-words --quick --epochs 10"),
        (cesta, meld, "--epochs 10"),
        (cesta, dailydialog, "--quantum --epochs 8"),
        (incongruity, cai2019, "--quantum --epochs 6"),
        (incongruity, mvsa_single, "--epochs 8"),
        (humour, hahackathon, "--quantum"),
    ],
    ids=lambda value: getattr(value, "__name__", "").removeprefix("examples."),
)
def test_learns(tmp_path, tiny_encoder, tiny_gpt2, monkeypatch, example, make, options):
    make(tmp_path)
    if make is mvsa_single:
        shrink_resnet(monkeypatch)
    model = ["--model", tiny_gpt2] if example is humour else ["--encoder", tiny_encoder]
    if example is efnn:
        options += f" --plot {tmp_path / 'words.png'}"
    example.main([*options.split(), *model, "--data", str(tmp_path), "--report", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert min(report["metrics"].values()) > 0.85, report["metrics"]
    assert report["baseline"].keys() == report["metrics"].keys()
    assert (tmp_path / "words.png").is_file() == (example is efnn)
    assert ("sarcasm_f1" in report["metrics"]) == (make is cai2019)
    if example is not cnm:  # which ranks
        assert report["majority"]["accuracy"] < 0.7
