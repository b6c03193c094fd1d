import math

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from examples.common import features
from examples.common.cli import InputError
from examples.datasets.style_sets import STYLES, outer_quartiles, read_styles, without_leaks
from examples.styles.__main__ import main
from examples.styles.generation import CANDIDATES, StyleGuide
from examples.styles.models import SharedDecoder, SharedState

FOUR = ["politeness", "sentiment", "sarcasm", "joy"]
MASK = torch.tensor([[True, True, True], [True, False, False]])


class Numbers:
    """A tokenizer whose words are their own ids."""

    def __call__(self, word, add_special_tokens):
        return {"input_ids": [int(word)]}

    def batch_decode(self, ids, skip_special_tokens):
        return ids.tolist()


def test_the_decoder_starts_as_t5_choosing_between_two_words(monkeypatch):
    monkeypatch.setattr(features, "fast_dtype", lambda device: torch.float32)
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    t5 = T5ForConditionalGeneration(T5Config(decoder_start_token_id=0, **sizes)).eval()
    model = SharedDecoder(t5, Numbers(), {"2": ("3", "4"), "5": ("6", "7")}).eval()
    states = torch.randn(2, 3, 8)
    logits = t5(encoder_outputs=(states,), attention_mask=MASK, decoder_input_ids=torch.tensor([[0, 5], [0, 2]])).logits
    expected = logits[:, -1].gather(1, torch.tensor([[6, 7], [3, 4]])).log_softmax(1)
    torch.testing.assert_close(model(states, MASK, torch.tensor([1, 0])), expected)


def test_every_style_measures_the_same_state():
    torch.manual_seed(0)
    model, states = SharedState(8, styles=3, dim=4), torch.randn(2, 3, 8)
    for row in range(2):
        real, imaginary = model.project(states[row, MASK[row]]).chunk(2, -1)
        norms = (real + 1j * imaginary).norm(dim=1)
        kets = (real + 1j * imaginary) / norms[:, None]
        rho = (norms.softmax(0)[:, None] * kets).T @ kets.conj()
        for style, measurement in enumerate(model.measurements):
            born = torch.einsum("ij,kji->k", rho, measurement.effects).real
            torch.testing.assert_close(model(states, MASK, torch.tensor([style] * 2))[row].exp(), born)


@pytest.mark.parametrize("strength", [0, 1, 3])
def test_guidance_is_bayes_rule_over_the_likeliest_tokens(strength):
    torch.manual_seed(0)
    scores, p_style = torch.randn(2, 40), torch.rand(2, 40)

    def judge(texts):
        return torch.tensor([math.log(p_style[first, last]) for first, last in texts])

    guided = StyleGuide(Numbers(), judge, strength)(torch.tensor([[0], [1]]), scores).softmax(1)
    likely = scores >= scores.topk(CANDIDATES).values[:, -1:]
    joint = scores.softmax(1) * p_style**strength * likely
    torch.testing.assert_close(guided, joint / joint.sum(1, keepdim=True))


def test_a_text_that_tests_one_style_trains_no_other():
    styles = {"a": [[("Thanks, all!", 1), ("kept", 0)], [], []], "b": [[], [("thanks all", 1)], [("thanks all .", 0)]]}
    assert without_leaks(styles) == {"a": [[("kept", 0)], [], []], "b": [[], [], [("thanks all .", 0)]]}


def test_only_the_outer_quartiles_are_labelled():
    assert outer_quartiles([("low", 1), ("middle", 2), ("high", 3.5)], [0, 1, 2, 3, 4]) == [("low", 0), ("high", 1)]


def test_hummingbirds_inverted_labels_are_turned_round(data_root):
    styles, human = read_styles(data_root)
    assert list(styles) == list(STYLES)
    fear = [label for split in styles["fear"] for _, label in split]
    assert 0 < sum(fear) < len(fear) / 4
    assert {text for text, _ in human["politeness"]} == {text for text, _ in styles["fear"][2]}


def test_one_data_sets_folder_is_not_the_root(tmp_path):
    with pytest.raises(InputError, match=r"hummingbird.*--data"):
        main(["--data", str(tmp_path)])


def planted_styles(root):
    """A text's first letter decides the even styles, and its last the odd ones."""
    texts = [(f"{'ab'[a]} {c} {'yz'[z]}", (a, z)) for c in ("m m", "n n", "m n", "n m") for a in (0, 1) for z in (0, 1)]
    splits = texts[:8], texts[8:12], texts[12:]
    styles = {
        name: [[(text, bits[at % 2]) for text, bits in split] for split in splits] for at, name in enumerate(FOUR)
    }
    return styles, {name: styles[name][2] for name in ("politeness", "sentiment", "joy")}


@pytest.mark.parametrize("options", ["--epochs 60", "--quantum --epochs 25 --separate"])
def test_styles_are_learned_related_and_written(monkeypatch, tiny_t5, tiny_gpt2, options):
    monkeypatch.setattr("examples.styles.__main__.read_styles", planted_styles)
    monkeypatch.setattr("examples.styles.__main__.NAMES", FOUR)
    monkeypatch.setattr("examples.styles.__main__.STYLES", {name: STYLES[name] for name in FOUR})
    models = ["--model", tiny_t5, "--language-model", tiny_gpt2]
    report = main([*models, "--style", "politeness", "--prompt", "m", "--strength", "500", *options.split()])
    for figures in (report["metrics"], report["baseline"], *report.get("others", {}).values()):
        assert figures["accuracy"] > 0.85
    assert report["majority"]["accuracy"] == 0.5 and ("others" in report) == ("--separate" in options)
    links = report["correlations"]["politeness"]
    assert links["sarcasm"] > 0.9 and abs(links["sentiment"]) < 0.3 and report["agreement_with_humans"] > 0.9
    assert all(text.startswith("m") and text != "m" for [text] in report["samples"].values())
    assert report["samples_judged"]["polite"] > report["samples_judged"]["rude"]
