"""The readers of the sentence, answer, MELD, MVSA and MUStARD++ sets, against the sets' published sizes."""

import gzip
import hashlib
import json
from collections import Counter
from pathlib import Path

import pytest

from examples.common.cli import InputError
from examples.common.images import pixels
from examples.datasets import answers, figlang, goemotions, sentences
from examples.datasets.meld import read_conversations, read_meld
from examples.datasets.mustard_pp import read_mustard_pp
from examples.datasets.mvsa import read_mvsa

SIZES = {"trec": [5452, 500], "mr": [10662], "cr": [3771], "mpqa": [10603], "subj": [10000], "sst2": [67349, 872, 1821]}


@pytest.mark.parametrize("name", SIZES)
def test_sentences(data_root, name):
    parts = sentences.read_sentences(name, data_root / name)
    assert [len(part) for part in parts] == SIZES[name]
    assert {label for _, label in parts[0]} == set(range(6 if name == "trec" else 2))


def test_a_question_does_not_hold_its_label(data_root):
    assert sentences.read_sentences("trec", data_root / "trec")[1][0] == ("How far is it from Denver to Aspen ?", 5)


@pytest.mark.parametrize(("name", "sizes"), [("wikiqa", [873, 126, 243]), ("trecqa", [83, 78, 89])])
def test_questions(data_root, name, sizes):
    assert [len(part) for part in answers.read_questions(name, data_root / name)] == sizes


def test_pinned_hashes_are_those_of_the_files(data_root):
    for name, files in (sentences.FILES | answers.FILES).items():
        for link, sha256 in files.items():
            (path,) = (data_root / name).glob(f"{Path(link).name}*")
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            assert hashlib.sha256(content).hexdigest() == sha256


def test_meld(data_root):
    parts = read_meld(data_root / "meld")
    assert [(len(part), sum(map(len, part))) for part in parts] == [(1038, 9989), (114, 1109), (280, 2610)]
    assert [turn.speaker for turn in parts[1][0][:2]] == ["Phoebe", "Monica"]


def test_mvsa(data_root):
    posts = read_mvsa(data_root / "mvsa_single")
    assert Counter(post.sentiment for post in posts) == {0: 423, 1: 154, 2: 923}
    assert pixels(posts[0].image, 32).shape == (3, 32, 32)


def test_mustard_pp(data_root):
    scenes = read_mustard_pp(data_root / "mustard_pp")
    assert Counter(dialogue.label for dialogue, _ in scenes) == {"sarcastic": 601, "not sarcastic": 601}
    assert Counter(sentiment for _, sentiment in scenes) == {0: 847, 1: 172, 2: 183}
    assert scenes[0][0].context[-1] == "A few months."


@pytest.mark.parametrize(
    ("read", "files", "content", "message"),
    [
        (
            lambda folder: sentences.read_sentences("trec", folder),
            ["train_5500.label", "TREC_10.label"],
            "NUM:a b\nc d",
            "line 2",
        ),
        (lambda folder: sentences.read_sentences("cr", folder), ["custrev.pos", "custrev.neg"], "\n", "is empty"),
        (
            lambda folder: answers.read_questions("wikiqa", folder),
            ["train.txt", "dev.txt", "test.txt"],
            "q\ta\t2",
            "line 1",
        ),
        (
            lambda folder: answers.read_questions("wikiqa", folder),
            ["train.txt", "dev.txt", "test.txt"],
            "q\ta\t1",
            "no question",
        ),
        (read_meld, ["train_sent_emo.csv"], "Utterance\nHello", "Dialogue_ID"),
        (read_mustard_pp, ["mustard++_text.csv"], "SENTENCE\nHello", "SCENE"),
        (read_mvsa, ["train.txt", "data.zip"], "guid,tag\n1,neutral", "not a zip file"),
    ],
)
def test_bad_files_are_named(tmp_path, read, files, content, message):
    for name in files:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message) as raised:
        read(tmp_path)
    assert files[0] in str(raised.value)


def test_a_table_as_a_spreadsheet_saves_it(tmp_path):
    header = "Utterance;Speaker;Emotion;Sentiment;Dialogue_ID;Utterance_ID"
    rows = ["", header, "Oh, hi;Zo\u00eb;joy;positive;0;0", ";;;;;", "Bye;Zoe\u0308;joy;positive;0;1"]
    (tmp_path / "a.csv").write_text("\n".join(rows), encoding="utf-8")
    (turns,) = read_conversations(tmp_path / "a.csv")
    assert [(turn.text, turn.speaker) for turn in turns] == [("Oh, hi", "Zo\u00eb"), ("Bye", "Zo\u00eb")]


def test_a_question_in_either_unicode_form_is_one_question(tmp_path):
    (tmp_path / "a.txt").write_text('Caf\u00e9?\t"Yes\t1\nCafe\u0301?\tNo"\t0\n', encoding="utf-8")
    assert answers.read_answerable(tmp_path / "a.txt") == [
        answers.Question("Caf\u00e9?", ['"Yes', 'No"'], [True, False])
    ]


def test_comments_with_plain_quotation_marks(tmp_path):
    (tmp_path / "emotions.txt").write_text("joy\nfear")
    for file in goemotions.FILES:
        (tmp_path / file.name).write_text('"Great" work\t0,1\tid\n"Never closed\t1\tid\n')
    assert goemotions.read_goemotions(tmp_path)[0] == [('"Great" work', ["joy", "fear"]), ('"Never closed', ["fear"])]


def test_a_context_that_went_through_pandas(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"response": "Sure", "label": "SARCASM", "context": "['Hi' 'Ho']"}))
    assert figlang.read_responses(tmp_path / "a.jsonl")[0].context == ("Hi", "Ho")
