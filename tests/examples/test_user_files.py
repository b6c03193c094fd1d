import gzip
import json

import pytest

from examples.common.cli import InputError
from examples.datasets.dialogues import Dialogue
from examples.datasets.user_files import read_dialogues, read_training_dialogues

EXPECTED = [Dialogue("Oh, super", "1", ("It rains", "Ça va?"), "Al", ("Bo", "Al")), Dialogue("Thanks", "0")]
FIRST = {"context": ["It rains", "Ça va?"], "speaker": "Al", "context_speakers": ["Bo", "Al"]}
HEADER = "utterance,label,context,speaker,context_speakers\n"
FORMS = {
    "lines.csv": HEADER + '"Oh, super",1,"It rains\nÇa va?",Al,"Bo\nAl"\nThanks,0,,,\n',
    "json.csv": HEADER + '"Oh, super",1,"[""It rains"", ""Ça va?""]",Al,"[""Bo"",""Al""]"\nThanks,0,[],,[]',
    "pandas.csv": f",{HEADER}0,\"Oh, super\",1,\"['It rains', 'Ça va?']\",Al,\"['Bo', 'Al']\"\n1,Thanks,0,[],,[]\n",
    "excel.CSV": '\ufeffText; Label ;Context;Speaker;Context Speakers;\r\nOh, super;1;"It rains\r\nÇa va?";Al;"Bo\nAl";'
    "\r\n;;;;;\r\nThanks ; 0\r\n",
    "tabs.tsv": HEADER.replace(",", "\t") + 'Oh, super\t1\t["It rains", "Ça va?"]\tAl\t["Bo", "Al"]\nThanks\t0\n',
    "rows.jsonl": json.dumps({"utterance": "Oh, super", "label": 1, "id": {"a": 1}, **FIRST})
    + '\n\n{"text": "Thanks", "label": "0", "context": null, "speaker": NaN}\n',
}


def written(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize("name", FORMS)
def test_every_form_reads_the_same(tmp_path, name):
    assert list(read_dialogues(written(tmp_path, name, FORMS[name])).values()) == EXPECTED
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FORMS[name].encode()))
    assert list(read_dialogues(tmp_path / f"{name}.gz").values()) == EXPECTED


def test_text_that_looks_like_structure_stays_text(tmp_path):
    rows = read_dialogues(written(tmp_path, "a.csv", "utterance,context\n=1+1,[laughs] sure\nNA,\n"), labelled=False)
    assert rows == {2: Dialogue("=1+1", context=("[laughs] sure",)), 3: Dialogue("NA")}
    rows = read_dialogues(written(tmp_path, "a.jsonl", '{"utterance": "a\u2028b"}'), labelled=False)
    assert rows == {1: Dialogue("a\u2028b")}


def test_spellings_of_a_label_are_one_class(tmp_path):
    path = written(tmp_path, "a.csv", "utterance,label\na,1\nb,1.0\nc,true\nd,TRUE\n")
    assert [dialogue.label for dialogue in read_training_dialogues(path)] == ["1", "1", "true", "true"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "utterance,class\nhi,1\n", "row 1: no column 'label'"),
        ("a.csv", "utterance,text,label\nhi,ho,1\n", "row 1: two columns mean 'utterance'"),
        ("a.csv", "utterance,label\nhi,1\n\n  ,0\n", "row 4: the utterance is empty"),
        ("a.csv", "utterance,label\nhi,1\nho,\n", "row 3: the label is missing"),
        ("a.csv", "utterance,label\nhi,NaN\n", "row 2: the label is missing"),
        ("a.csv", "utterance,label\nhi, there,1\n", "row 2: more cells than columns"),
        ("a.csv", "utterance,label,context\nhi, there,1,\n", "row 2: more cells than columns"),
        ("a.csv", 'utterance,label\nhi,1\n"ho,0\nha,1\n', "row 3: .*quotation marks"),
        ("a.csv", "utterance,label\nhi,1\nutterance,label\n", "row 3: the header again"),
        ("a.csv", "utterance,label,context\nhi,1,['a\n", "row 2: context starts like a list"),
        ("a.csv", HEADER + "hi,1,ho,Al,\"['Al','Bo']\"\n", "row 2: the context has 1 turns, but .* 2 names"),
        ("a.csv", "utterance,label\na,yes\nb,yes\nc,yse\n", "row 4: no other row has the label 'yse'"),
        ("a.csv", "utterance,label\na,yes\nb,yes\n", "every row has the label 'yes'"),
        ("a.csv", "utterance,label\n", "has no rows"),
        ("a.jsonl", '{"utterance": "hi", "label": 1}\n{"label": 0}', "row 2: no column 'utterance'"),
        ("a.jsonl", '{"utterance": "hi", "label": [1]}', "row 1: label must be text"),
        ("a.jsonl", '{"utterance": "hi", "label": 1, "context": ["a", ""]}', "row 1: turn 2 of the context is empty"),
        ("a.jsonl", '{"utterance": "\\ud83d", "label": 1}', "row 1: utterance holds half"),
        ("a.jsonl", '\n{"utterance": "hi"', "row 2: each line must be one JSON object"),
        ("a.jsonl", "[1]", "row 1: each line must be one JSON object"),
        ("a.xlsx", "", "must end in .csv"),
    ],
)
def test_errors_name_the_file_and_row(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_training_dialogues(written(tmp_path, name, text))


def test_a_test_file_may_only_use_the_training_labels(tmp_path):
    with pytest.raises(InputError, match=r"row 3: the label 'maybe' is not one of \['no', 'yes'\]"):
        read_dialogues(written(tmp_path, "a.csv", "utterance,label\na,Yes\nb,maybe\n"), labels=["yes", "no"])
