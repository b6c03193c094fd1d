import math

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from examples import humour
from examples.common import features
from examples.common.cli import InputError

JOKES = [([3, 1, 4, 1, 5], [9, 2]), ([6], [5, 3, 5, 8]), ([9, 7], [9])]


@pytest.fixture
def gpt2(monkeypatch):
    monkeypatch.setattr(features, "fast_dtype", lambda device: torch.float32)
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(initializer_range=0.5, **sizes)).eval()


def test_surprisal_is_the_models_own_loss_and_uncertainty_its_entropy(gpt2):
    for (setup, punchline), (uncertainty, surprisal) in zip(JOKES, humour.language_features(gpt2, JOKES), strict=True):
        alone = gpt2(torch.tensor([setup + punchline]), labels=torch.tensor([[-100] * len(setup) + punchline]))
        torch.testing.assert_close(surprisal, alone.loss)
        next_word = torch.distributions.Categorical(logits=alone.logits[0, len(setup) - 1 : -1])
        torch.testing.assert_close(uncertainty, next_word.entropy().mean())


def test_entropy_and_overlap_of_orthogonal_words():
    table = torch.cat([torch.eye(4), -torch.eye(4)])  # already centred
    means, quantum = humour.word_features(table, [([0, 1, 2], [2, 3]), ([0, 0], [1])])
    torch.testing.assert_close(quantum, torch.tensor([[math.log(3), 1 / 6], [0, 0]]))
    assert means[1].tolist() == [1, 0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Why not? Because.", ("Why not?", "Because.")),
        ('He said "No." I left', ('He said "No."', "I left")),
        ("Dr. Who met Mr. J. Bond in 3.5 days. Odd!", ("Dr. Who met Mr. J. Bond in 3.5 days.", "Odd!")),
        ("One sentence.", None),
        ("One. Two. Three.", None),
        ("No punchline. :)", None),
    ],
)
def test_a_joke_has_two_sentences(text, parts):
    assert humour.split_joke(text) == parts


def test_too_few_jokes_are_refused(tmp_path):
    for name in ("hahackathon_train.csv", "dev.csv", "gold-test-27446.csv"):
        (tmp_path / name).write_text("text,is_humor\nWhy? Because.,1\n")
    with pytest.raises(InputError, match="5 jokes"):
        humour.main(["--data", str(tmp_path)])


def test_gpt2_finds_real_punchlines_as_surprising_as_english(data_root):
    report = humour.main(["--data", str(data_root / "hahackathon"), "--quick", "--quantum"])
    assert report["texts"] == 48
    jokes = report["feature_means"]["jokes"]
    assert list(jokes) == ["uncertainty", "surprisal", "entropy", "overlap"]
    assert 2 < jokes["surprisal"] < 7
