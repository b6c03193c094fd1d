import json

import pytest
import torch
from PIL import Image

from examples import incongruity
from examples.common.cli import InputError
from examples.datasets.sarcasm_tweets import read_attributes, read_cai, read_mmsd2


def padded(lengths, dim):
    return torch.randn(len(lengths), max(lengths), dim), torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


@pytest.fixture
def tweets(tmp_path):
    """A folder in Cai et al.'s format, in which the ids run from 0 to 11."""
    folder = tmp_path / "cai2019"
    folder.mkdir()
    for start, name in zip((0, 4, 8), ("train.txt", "valid2.txt", "test2.txt"), strict=True):
        rows = [[str(row), f"day {row} # tag{row}", row % 2] for row in range(start, start + 4)]
        (folder / name).write_text("\r\n".join(map(repr, rows)))
    (folder / "extract_all").write_text("\n".join(repr([str(row), "cat", "hat"]) for row in range(12)))
    return folder


@pytest.mark.parametrize("quantum", [False, True])
def test_co_attention_follows_its_formula_and_ignores_padding(quantum):
    torch.manual_seed(0)
    model = incongruity.Incongruity(6, 5, 2, quantum, width=8)
    (text, text_mask), (tags, tags_mask) = padded([4, 2], 8), padded([2, 3], 8)
    for row, actual in enumerate(model.co_attend(text, text_mask, tags, tags_mask)):
        h, t = text[row, text_mask[row]], tags[row, tags_mask[row]]
        wt = t @ model.affinity.w.weight.T
        if quantum:
            bras, kets = ((x[:, :4] + 1j * x[:, 4:]) / x.norm(dim=1, keepdim=True) for x in (h, wt))
            c = model.affinity.scale * (bras.conj() @ kets.T).abs() ** 2
        else:
            c = torch.tanh(h @ wt.T)
        torch.testing.assert_close(actual, c.amax(0).softmax(0) @ t)


def test_the_answer_depends_on_the_image_but_not_on_its_padding():
    torch.manual_seed(0)
    model = incongruity.Incongruity(6, 5, 2, False, width=8).eval()
    text, (image, mask), tags = padded([4, 2], 6), padded([1, 3], 5), padded([2, 3], 6)
    logits = model(*text, image, mask, *tags)
    torch.testing.assert_close(model(*text, image + 9 * ~mask[..., None], mask, *tags), logits)
    assert (model(*text, -image, mask, *tags) - logits).abs().min() > 1e-4


def test_users_pictures_and_their_text_replace_attributes_and_hashtags(tweets, tmp_path, tiny_encoder, monkeypatch):
    (tweets / "extract_all").unlink()
    for row in range(12):
        Image.new("RGB", (8, 8), (20 * row, 0, 0)).save(tmp_path / f"{row}.jpg")
    (tmp_path / "ocr.json").write_text(json.dumps({"1": "stop"}))
    encoded, encode = [], incongruity.encode
    monkeypatch.setattr(incongruity, "encode", lambda *arguments: encoded.extend(encode(*arguments)) or encoded)
    options = ["--images", str(tmp_path), "--image-text", str(tmp_path / "ocr.json"), "--encoder", tiny_encoder]
    incongruity.main(["--data", str(tweets), "--epochs", "1", *options])
    _, image, tags = encoded
    assert image.pad(torch.arange(12))[0].shape == (12, 16, 2048)
    assert tags.offsets.diff().tolist() == [2, 2 + len("stop")] + [2] * 10


@pytest.mark.parametrize(
    ("name", "content", "option", "message"),
    [
        ("train.txt", "['0', 'text', 2]", None, "train.txt"),
        ("train.txt", "print('no code runs')", None, "train.txt"),
        ("test2.txt", "", None, "split"),
        ("extract_all", "['0', 'cat']", None, "11 tweets"),
        ("ocr.json", "[]", "--image-text", "ocr.json.*JSON"),
        ("ocr.json", '{"99": "stop"}', "--image-text", "ocr.json.*ids"),
        ("picture", "", "--images", "--images.*0.jpg"),
    ],
)
def test_bad_input_is_named(tweets, name, content, option, message):
    (tweets / name).write_text(content)
    with pytest.raises(InputError, match=message):
        incongruity.main(["--data", str(tweets), *([option, str(tweets / name)] if option else [])])


def test_the_readers_give_the_published_counts(data_root):
    cai, mmsd2 = read_cai(data_root / "cai2019"), read_mmsd2(data_root / "mmsd2")
    counts = [(len(split), sum(tweet.label for tweet in split)) for split in cai + mmsd2]
    assert counts == [(19816, 8642), (2410, 959), (2409, 959), (19816, 9576), (2410, 1042), (2409, 1037)]
    assert len(read_attributes(data_root / "mmsd2", mmsd2[2])[0].split()) == 5
