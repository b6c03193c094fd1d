import hashlib
import json
import random
import re
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from examples.common.cli import InputError
from examples.common.files import read_text
from examples.datasets import figlang, mustard
from examples.qpin import command
from examples.qpin.command import main
from examples.qpin.model import PARTS, QPIN, Design


def unit(x):
    return x / x.norm(dim=-1, keepdim=True)


def small_net(**choices):
    net = QPIN(Design(context_turns=2, measurements=5, cnn_dim=9, speakers="both", **choices), 6, 7, 2, 2)
    for parameter in (net.word_phase.weight[1:], net.speaker_score.weight[1:], net.turn_score, net.position.phase):
        torch.nn.init.normal_(parameter)
    present = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 0, 0]]).bool()
    mask = torch.arange(4) < torch.tensor([4, 1, 2, 3, 4, 2])[:, None]
    words, speakers = torch.randint(8, (6, 4)), torch.tensor([[1, 2, 0], [2, 1, 0], [1, 0, 0]])
    return net, (torch.randn(6, 4, 6), words, mask, present, speakers, torch.randn(3, 3, 6))


@pytest.mark.parametrize("composition", ["mixture", "product"])
def test_probabilities_follow_the_equations(composition):
    net, inputs = small_net(composition=composition)
    seen = []
    net.measurement.register_forward_hook(lambda layer, state, output: seen.append(output))
    net(*inputs)
    vectors, words, mask, present, speakers, names = inputs
    texts = iter(unit((unit(vectors) * torch.exp(1j * net.word_phase(words)) * mask[..., None]).sum(1)))
    position = unit(net.position.amplitude * torch.exp(1j * net.position.phase))
    for row, count in enumerate(present.sum(1).tolist()):
        u = [unit(next(texts) + PARTS[1] * position[c] + PARTS[2] * unit(names[row, c])) for c in range(count)]
        shares = [1] + [1 / max(count - 1, 1)] * (count - 1)
        weights = [shares[c] * (net.turn_score[c] + net.speaker_score(speakers[row, c])).exp() for c in range(count)]
        if composition == "product":
            u, weights = [torch.kron(u[0], turn) for turn in u[1:] or u], weights[1:] or weights
        rho = sum(weight * torch.outer(ket, ket.conj()) for weight, ket in zip(weights, u, strict=True)) / sum(weights)
        v = net.measurement.vectors
        torch.testing.assert_close(seen[0][row] / len(rho), (v.conj() @ rho @ v.T).diagonal().real)


@pytest.mark.parametrize("composition", ["mixture", "product"])
@pytest.mark.parametrize("variant", ["qm", "cnn", "qm-cnn"])
def test_every_parameter_learns(variant, composition):
    net, inputs = small_net(variant=variant, composition=composition, dropout=0)
    torch.nn.functional.cross_entropy(net(*inputs), torch.tensor([0, 1, 1])).backward()
    for name, parameter in net.named_parameters():
        cancelled_by_batch_norm = name == "cnn.layers.3.bias"
        assert parameter.grad.isfinite().all() and (parameter.grad.any() or cancelled_by_batch_norm), name


def write_rows(path, cue, count=120):
    """Rows whose label shows only in the `cue` column."""
    chance, rows = random.Random(count), []
    for row in range(count):
        letters = {column: "mnop" for column in ("utterance", "context", "speaker")} | {cue: ["abcd", "wxyz"][row % 2]}
        texts = {
            column: "".join(chance.choices(some, k=1 if column == "speaker" else 8)) for column, some in letters.items()
        }
        rows.append(texts | {"label": ["plain", "wry"][row % 2]})
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.parametrize(
    ("cue", "options"),
    [
        ("utterance", ["--variant", "cnn", "--cnn-dim", "9"]),
        ("context", ["--composition", "product"]),
        ("speaker", ["--speakers", "name"]),
        ("speaker", ["--speakers", "factor"]),
    ],
)
def test_finds_the_cue(tmp_path, tiny_encoder, cue, options):
    report = main(["--train", write_rows(tmp_path / "a.jsonl", cue), "--encoder", tiny_encoder, *options])
    assert report["metrics"]["accuracy"] >= 0.9 and report["majority"]["accuracy"] == 0.5


def test_train_save_and_predict(tmp_path, tiny_encoder, capsys):
    train, test = write_rows(tmp_path / "a.jsonl", "utterance"), write_rows(tmp_path / "b.jsonl", "utterance", 20)
    model, output = tmp_path / "model.safetensors", tmp_path / "labels.jsonl"
    options = ["--encoder", tiny_encoder, "--variant", "qm-cnn", "--cnn-dim", "4", "--speakers", "both"]
    assert main(["--train", train, "--test", test, "--save", str(model), *options])["metrics"]["accuracy"] == 1
    main(["--model", str(model), "--predict", test, "--output", str(output)])
    answers = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(answer["row"], answer["label"]) for answer in answers] == list(enumerate(["plain", "wry"] * 10, 1))

    # A row's answer does not depend on the rest of its file; speakers and words may be new.
    first = json.loads(read_text(tmp_path / "b.jsonl").split("\n")[0])
    new = f"utterance,context,speaker\n{first['utterance']},{first['context']},{first['speaker']}\nzzyyxxww 9,,Newcomer"
    (tmp_path / "new.csv").write_text(new)
    capsys.readouterr()
    main(["--model", str(model), "--predict", str(tmp_path / "new.csv")])
    again, stranger = map(json.loads, capsys.readouterr().out.splitlines())
    assert again["probabilities"] == pytest.approx(answers[0]["probabilities"], abs=2e-3)
    assert stranger["row"] == 3 and sum(stranger["probabilities"].values()) == pytest.approx(1, abs=1e-3)

    with safe_open(model, "pt") as file:
        metadata = file.metadata()
    assert metadata["format_version"] == "1"  # with no tuned layers, older releases can still read it
    other_encoder = metadata["model"].replace('"identity": "', '"identity": "0')
    for change, message in [({"format_version": "3"}, "format 3"), ({"model": other_encoder}, "--encoder")]:
        save_file(load_file(model), tmp_path / "changed", metadata | change)
        with pytest.raises(InputError, match=message):
            main(["--model", str(tmp_path / "changed"), "--predict", test])
    whole = model.read_bytes()
    for damaged in (
        whole[:-9],
        whole[:-4] + bytes(4),
        whole.replace(b"wry", b"wrx"),
        whole.replace(b"layer", b"lbyer"),
    ):
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            main(["--model", str(tmp_path / "damaged"), "--predict", test])
    with pytest.raises(InputError, match=r"a\.jsonl"):
        main(["--model", train, "--predict", test])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--predict a.csv", "--predict --model"),
        ("--predict a.csv --model m --epochs 3", "--epochs --predict"),
        ("--predict a.csv --model m --tune", "--tune --predict"),
        ("--train a.csv --dataset reddit", "--dataset --train"),
        ("--train a.csv --save ./a.csv", "--save --train"),
        ("--predict a.csv --model m --output m", "--output --model"),
    ],
)
def test_options_that_conflict(options, named, capsys):
    with pytest.raises(SystemExit):
        main(options.split())
    assert set(re.findall(r"--\w+", capsys.readouterr().err.splitlines()[-1])) == set(named.split())


def test_mustard_has_its_official_splits(data_root):
    dialogues, folds = mustard.read_mustard(data_root / "mustard")
    official = json.loads((data_root / "mustard" / "split_indices.json").read_text())
    assert [list(fold) for fold in folds] == [[sorted(train), test] for train, test in official]
    assert sum(dialogue.label == "sarcastic" for dialogue in dialogues) == 345
    [(train, test)] = mustard.read_mustard(data_root / "mustard", hold_out_friends=True)[1]
    assert (len(train), len(test)) == (334, 356)


def test_the_pinned_hashes_are_those_of_the_data(data_root):
    for folder, file in [("mustard", mustard.CLIPS), *(("figlang2020", file) for file in figlang.REDDIT)]:
        content = read_text(file.locate(data_root / folder), "utf-8").encode()
        assert hashlib.sha256(content).hexdigest() == file.sha256


def plant(monkeypatch, reader, words):
    """Starts each utterance of a real set with one of two `words`, by its label."""
    read = getattr(command, reader)

    def planted(*args, **options):
        rows, folds = read(*args, **options)
        return [replace(row, utterance=words[row.label == "sarcastic"] + row.utterance) for row in rows], folds

    monkeypatch.setattr(command, reader, planted)


def test_quick_run_on_mustard_with_bert(data_root, monkeypatch):
    plant(monkeypatch, "read_mustard", ["I am sad and sorry to say: ", "Oh wow, how utterly brilliant! "])
    report = main(["--data", str(data_root / "mustard"), "--quick"])
    assert report["design"]["measurements"] == 1400 and report["majority"]["accuracy"] == 0.5
    assert report["metrics"]["accuracy"] > 0.85 and report["baseline"]["accuracy"] > 0.85


def test_quick_run_on_reddit(data_root, tiny_encoder, monkeypatch):
    plant(monkeypatch, "read_reddit", ["0" * 20 + " ", "9" * 20 + " "])
    options = ["--dataset", "reddit", "--data", str(data_root / "figlang2020"), "--quick", "--encoder", tiny_encoder]
    report = main([*options, "--epochs", "20"])
    assert report["design"]["measurements"] == 800 and report["majority"]["accuracy"] == 0.5
    assert report["metrics"]["accuracy"] > 0.85
    with pytest.raises(InputError, match="--speakers name"):
        main([*options, "--speakers", "name"])


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_an_output_may_not_be_a_link_to_an_input(tmp_path, link, capsys):
    train = write_rows(tmp_path / "a.jsonl", "utterance")
    getattr(tmp_path / "link", link)(train)
    with pytest.raises(SystemExit):
        main(["--train", train, "--report", str(tmp_path / "link")])
    assert "--train" in capsys.readouterr().err.splitlines()[-1]
