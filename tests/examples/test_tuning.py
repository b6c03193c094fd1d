import json
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from examples.common import features
from examples.common.cli import InputError
from examples.common.features import TextEncoder
from examples.datasets.dialogues import Dialogue
from examples.qpin import classifier
from examples.qpin.classifier import Classifier, Corpus
from examples.qpin.command import build_parser, chosen_encoder, main
from examples.qpin.model import Design
from examples.qpin.tuning import Tuned

CPU = torch.device("cpu")


@pytest.mark.parametrize("tuned", [1, 2])
@pytest.mark.parametrize("kind", features.BERTS)
def test_cached_states_and_top_layers_make_the_whole_encoder(tiny_encoder, tmp_path, monkeypatch, kind, tuned):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    monkeypatch.setattr(features, "fast_dtype", lambda device: torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny_encoder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), pad_token_id=0, initializer_range=0.5, **sizes)
    whole = AutoModel.from_config(config).eval()
    monkeypatch.setattr(features, "load_pretrained", lambda *_: (tokenizer, whole))
    dialogues = [Dialogue("oh great", context=("unread", "rain", "yes")), Dialogue("no")]
    expected = []
    for text, lengths in [("rain [SEP] yes [SEP] oh great", [6, 4, 8]), ("no", [4])]:
        states = whole(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2][0]
        expected += reversed(states.split(lengths))

    corpus = Corpus(dialogues, TextEncoder(kind, CPU, layer=2, tuned=tuned), Design(context_turns=2))
    net = Tuned(corpus.top, 16, lambda vectors, *_: vectors).eval()
    vectors, ids, mask = corpus.tokens.pad(corpus.texts[corpus.present])
    torch.testing.assert_close(net(vectors, ids, mask, corpus.present)[mask], torch.cat(expected), atol=0.02, rtol=0)


def write_pairs(path, count):
    """The label says whether the utterance repeats its context, so neither turn tells anything alone."""
    pairs = [random.Random(count + row).choices(["a", "z"], k=2) for row in range(count)]
    rows = [{"utterance": now, "context": before, "label": str(now == before)} for now, before in pairs]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def test_tuned_layers_learn_are_saved_and_give_the_runs_probabilities(tmp_path, tiny_encoder, monkeypatch, capsys):
    monkeypatch.setattr(classifier, "TUNING_RATE", 0.02)  # a random encoder has far to go
    monkeypatch.setattr(classifier, "TUNING_RATE_SUM", 1)
    seen, probabilities = [], Classifier.probabilities
    monkeypatch.setattr(Classifier, "probabilities", lambda *args: seen.append(probabilities(*args)) or seen[-1])
    train, test, model = write_pairs(tmp_path / "a.jsonl", 128), write_pairs(tmp_path / "b.jsonl", 20), tmp_path / "m"
    report = main(["--train", train, "--test", test, "--encoder", tiny_encoder, "--tune", "1", "--save", str(model)])
    # A linear head on frozen layers that barely attend could not pass .75.
    assert report["metrics"]["accuracy"] == report["baseline"]["accuracy"] == 1 > report["majority"]["accuracy"]

    weights, start = load_file(model), load_file(f"{tiny_encoder}/model.safetensors")
    tuned = {name.removeprefix("net.layers.0."): weight for name, weight in weights.items() if ".layers." in name}
    assert tuned.keys() == {name.removeprefix("encoder.layer.1.") for name in start if ".layer.1." in name}
    assert not any(torch.equal(weight, start[f"encoder.layer.1.{name}"]) for name, weight in tuned.items())
    with safe_open(model, "pt") as file:
        assert file.metadata()["format_version"] == "2"
    capsys.readouterr()
    main(["--model", str(model), "--predict", test])
    answers = [list(json.loads(line)["probabilities"].values()) for line in capsys.readouterr().out.splitlines()]
    torch.testing.assert_close(torch.tensor(answers), seen[0], atol=1e-4, rtol=0)

    model.write_bytes(model.read_bytes().replace(b'tuned\\": 1', b'tuned\\": 2'))
    with pytest.raises(InputError, match="damaged"):
        main(["--model", str(model), "--predict", test])


def test_how_many_layers_are_tuned(tiny_encoder, monkeypatch):
    monkeypatch.setattr("examples.qpin.command.TUNED_ON_CPU", 1)

    def count(options, device="cpu"):
        args = build_parser().parse_args(["--encoder", tiny_encoder, *options.split()])
        return len(chosen_encoder(args, torch.device(device))[2].top)

    assert [count(""), count("--tune"), count("--tune 2"), count("--tune", "meta")] == [0, 1, 2, 2]
    for options in ("--tune 3", "--tune 2 --layer 1", "--tune --layer 0"):
        with pytest.raises(InputError, match="tune"):
            count(options)


def test_long_dialogues_are_cut_to_the_encoders_positions(tiny_encoder):
    encoder = TextEncoder(tiny_encoder, CPU, tuned=1)
    tokens = encoder.together([["a " * 99] * 10], most=10)
    assert len(tokens) == 10 and 490 < len(tokens.ids) <= 510
    with pytest.raises(InputError, match="200 turns"):
        encoder.together([["a"]], most=200)
