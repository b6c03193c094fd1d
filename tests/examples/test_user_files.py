import csv
import gzip
import io
import json
from unicodedata import normalize

import numpy as np
import pytest

from examples.common.cli import InputError
from examples.common.files import read_rows
from examples.datasets.dialogues import Dialogue
from examples.datasets.hahackathon import read_jokes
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


ABOVE = [
    "My chats",
    "My chats,,,,\n,,,,",
    "Chats; May, June, July, August, September, October, November\n",
    "Exported:,2024-05-01\nAuthor:,Al",
    '"Best of" chats\n\n5" screens',
    '"Never closed',
    '"Two\nlines"',
    "# One\n# Two\n# Three\n// Four",
    "# Columns: id, text, label",
    "Label",
]


@pytest.mark.parametrize("above", ABOVE)
@pytest.mark.parametrize("name", [name for name in FORMS if name != "rows.jsonl"])
def test_titles_and_comments_above_the_header(tmp_path, name, above):
    text = above + "\n" + FORMS[name].removeprefix("\ufeff")
    assert read(tmp_path, name, text) == EXPECTED
    assert len(read(tmp_path, name, text, labelled=False)) == len(EXPECTED)


@pytest.mark.parametrize("above", ["sep={}\r\n", '\ufeff"SEP={}"\n', "sep={0}{0}\nMy chats\n\n"])
@pytest.mark.parametrize("delimiter", ";,\t|")
def test_excels_line_that_names_the_separator(tmp_path, above, delimiter):
    text = table([["text", "label", "a, b; c, d; e"], ["Oh, no; yes", 1, ""]], delimiter=delimiter)
    assert read(tmp_path, "a.csv", above.format(delimiter) + text) == [Dialogue("Oh, no; yes", "1")]


@pytest.mark.parametrize("first", ["#", "#id", '"two\nlines"'])
def test_a_header_may_start_oddly_and_a_row_like_a_comment(tmp_path, first):
    rows = read_dialogues(written(tmp_path, "a.csv", f"{first},text,label\n#1,#irony,x\n2,sep=;,y\n"))
    assert rows == {2: Dialogue("#irony", "x"), 3: Dialogue("sep=;", "y")}


def test_comments_among_json_lines(tmp_path):
    assert read(tmp_path, "a.jsonl", "# My chats\n// of May\n" + FORMS["rows.jsonl"]) == EXPECTED


def test_a_title_above_one_column(tmp_path):
    rows = read_dialogues(written(tmp_path, "a.csv", "To label\ntext\nHi\nutterance\n"), labelled=False)
    assert rows == {3: Dialogue("Hi"), 4: Dialogue("utterance")}


def test_a_row_of_data_is_not_taken_for_a_missing_header(tmp_path):
    with pytest.raises(InputError, match=r"row 4: .*above"):
        read(tmp_path, "a.csv", "sentence,kind\nhi,call\nho,mail\nha,text\nhe,call\n", labelled=False)


def test_the_data_sets_readers_pass_over_the_same_lines(tmp_path):
    path = written(tmp_path, "a.csv", "sep=;\nJokes, May\n\nid;text;is_humor\n1;Ha, ha;1\n")
    assert read_jokes(path) == [("Ha, ha", 1)]
    assert list(read_rows(written(tmp_path, "a.csv", "sep=;\na, b, c;1\n"))) == [(2, ["a, b, c", "1"])]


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
        ("a.csv", "utterance,class\nhi,1\n", "row 1: .*'label'"),
        ("a.csv", "utterance,text,label\nhi,ho,1\n", "row 1: .*'utterance'"),
        ("a.csv", "utterance,label\nhi,1\n\n  ,0\n", "row 4: .*utterance"),
        ("a.csv", "utterance,label\nhi,1\nho,\n", "row 3: .*label"),
        ("a.csv", "utterance,label\nhi,NaN\n", "row 2: .*label"),
        ("a.csv", "utterance,label\nhi, there,1\n", "row 2: .*cells"),
        ("a.csv", "utterance,label,context\nhi, there,1,\n", "row 2: .*cells"),
        ("a.csv", 'utterance,label\nhi,1\n"ho,0\nha,1\n', "row 3: .*quotation marks"),
        ("a.csv", "utterance,label\nhi,1\nutterance,label\n", "row 3: .*header"),
        ("a.csv", "utterance,label,context\nhi,1,['a\n", "row 2: .*context"),
        ("a.csv", HEADER + "hi,1,ho,Al,\"['Al','Bo']\"\n", "row 2: .*1 turn.*2 name"),
        ("a.csv", "utterance,label\na,yes\nb,yes\nc,yse\n", "row 4: .*'yse'"),
        ("a.csv", "utterance,label\na,yes\nb,yes\n", "'yes'"),
        ("a.csv", "utterance,label\n", "rows"),
        ("a.jsonl", '{"utterance": "hi", "label": 1}\n{"label": 0}', "row 2: .*'utterance'"),
        ("a.jsonl", '{"utterance": "hi", "label": [1]}', "row 1: .*label"),
        ("a.jsonl", '{"utterance": "hi", "label": 1, "context": ["a", ""]}', "row 1: .*turn 2"),
        ("a.jsonl", '{"utterance": "\\ud83d", "label": 1}', "row 1: .*utterance"),
        ("a.jsonl", '\n{"utterance": "hi"', "row 2: .*JSON object"),
        ("a.jsonl", "[1]", "row 1: .*JSON object"),
        ("a.csv", "Chats of May\n\nutterance,class\nhi,1\n", "row 3: .*'label'.*'class'"),
        ("a.csv", "Chats of May\n\nsentence,class\nhi,1\n", "row 3: .*'utterance'.*'sentence'"),
        ("a.csv", '"Chats\nof May"\n\nutterance,label\nhi,1\nho,\n', "row 5: .*label"),
        ("a.csv", "ha,1\nutterance,label\nwell,1\nyes,0\n", "row 2: .*above"),
        ("a.csv", "#ha,1\n\nutterance,label\nwell,1\nyes,0\n", "row 3: .*above"),
        ("a.csv", "ha,a\nhi,b\nho,c\nutterance,label\nwell,1\nyes,0\n", "row 4: .*above"),
        ("a.csv", "sep=;\n", "rows"),
        ("a.csv", "", "rows"),
        ("a.xlsx", "", "csv"),
    ],
)
def test_errors_name_the_file_and_row(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_training_dialogues(written(tmp_path, name, text))


def test_a_test_file_may_only_use_the_training_labels(tmp_path):
    with pytest.raises(InputError, match=r"row 3: .*'maybe'.*\['no', 'yes'\]"):
        read_dialogues(written(tmp_path, "a.csv", "utterance,label\na,Yes\nb,maybe\n"), labels=["yes", "no"])


def table(rows, **dialect):
    """As pandas writes a frame: each cell's str, through the csv module."""
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def read(folder, name, text, **options):
    return list(read_dialogues(written(folder, name, text), **options).values())


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize("container", [np.array, lambda x: np.array(x, object), lambda x: list(np.array(x)), tuple])
@pytest.mark.parametrize(
    "turns",
    [
        ["It rains."],
        ["It rains.", "Come along?"],
        ["It's wet.", 'He said "no".', "\"It's\" 'a', 'b'", "...", "Well ... ] [", "a\\b\nc\td", "nan", "Ça va 🙂"],
        [f"Turn {number} is so long that NumPy breaks the line." for number in range(5)],
    ],
)
def test_arrays_as_pandas_writes_them(tmp_path, name, delimiter, container, turns):
    rows = [["text", "label", "context", "context_speakers"], ["Sure.", 1, container(turns), container(turns)]]
    (row,) = read(tmp_path, name, table(rows, delimiter=delimiter))
    assert row.context == row.context_speakers == tuple(turns)


@pytest.mark.parametrize(
    ("speakers", "names"), [([np.nan, "Al"], ("", "Al")), (["Al", None], ("Al", "")), ([7, 12], ("7", "12"))]
)
def test_an_array_of_speakers_may_have_gaps_or_numbers(tmp_path, speakers, names):
    rows = [["text", "label", "context", "context_speakers"], ["Sure.", 1, "a\nb", np.array(speakers, object)]]
    assert read(tmp_path, "a.csv", table(rows))[0].context_speakers == names


@pytest.mark.parametrize("turn", ["[...]", "[1] says so", "[None of it]", '("Really")', "(sighs) 'No', 'yes'"])
def test_a_turn_in_brackets_is_not_a_list(tmp_path, turn):
    assert read(tmp_path, "a.csv", table([["text", "label", "context"], ["Sure.", 1, turn]]))[0].context == (turn,)


@pytest.mark.parametrize(
    "context",
    [
        np.array(["Hi."] * 1001),
        np.arange(1001),
        "['a', ..., 'z']",
        "[“a”, “b”]",
        "['It rains.' 'Come al...",
        np.array([["a", "b"], ["c", "d"]]),
        np.array([b"a", b"b"]),
        [np.array(["a", "b"])],
        "<StringArray>\n['a', 'it's']\nLength: 2, dtype: str",
    ],
)
def test_an_array_that_cannot_be_read_whole_is_refused(tmp_path, context):
    with pytest.raises(InputError, match=r"row 2: context .*tolist"):
        read(tmp_path, "a.csv", table([["text", "label", "context"], ["Sure.", 1, context]]))


TEXTS = [
    ['"Great" work, that.', "Fine."],
    ['"Great"', "Fine."],
    ['"Oh, great."', "Well, fine."],
    ['"Oh, great."', 'A 5" nail'],
    ['"Never closed', "Fine."],
    ['"So it begins', 'and ends"', '"Great" work'],
    ['"Yes" or "no"', '""Wow""'],
]


@pytest.mark.parametrize("texts", TEXTS)
@pytest.mark.parametrize("line", ["{text}\t{label}\n", "{label}\t{text}\r\n"])
def test_plain_quotation_marks_in_a_tsv_are_text(tmp_path, texts, line):
    lines = [line.format(text="text", label="label"), *(line.format(text=text, label=1) for text in texts)]
    assert [row.utterance for row in read(tmp_path, "a.tsv", "".join(lines))] == texts


@pytest.mark.parametrize("texts", [*TEXTS, ["Fine."], ["Two\nlines"], ["A\ttab"]])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_a_tsv_may_quote_its_cells(tmp_path, texts, quoting):
    text = table([["text", "label"], *([text, 1] for text in texts)], delimiter="\t", quoting=quoting)
    assert [row.utterance for row in read(tmp_path, "a.tsv", text)] == texts


def test_excel_quotes_commas_in_a_tsv(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\tlabel\n"Oh, super"\t1\nFine.\t0\n')[0].utterance == "Oh, super"


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, "a.tsv", 'text\n"Great" work, that.\n', labelled=False) == [Dialogue('"Great" work, that.')]


@pytest.mark.parametrize(
    "text",
    [
        'text\tlabel\n"So it begins\tyes\nFine.\tno\nand ends"\tyes\n',
        'text\n"So it begins\nand ends"\n',
        'text\tcontext\n"So it begins\tand ends"\n',
    ],
)
def test_quotation_marks_never_swallow_cells_of_a_tsv(tmp_path, text):
    with pytest.raises(InputError, match=r"line 2: .*quotation marks"):
        read(tmp_path, "a.tsv", text, labelled=False)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_either_unicode_form_reads_the_same(tmp_path, name):
    columns = HEADER.strip().split(",")
    rows = [[normalize(form, "José")] * 5 for form in ("NFD", "NFC")]
    lines = "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows)  # with escaped accents
    text = table([columns, *rows]) if name == "a.csv" else lines
    assert read(tmp_path, name, text) == 2 * [Dialogue("José", "José", ("José",), "José", ("José",))]
    known = normalize("NFD", "JOSÉ")
    assert [row.label for row in read(tmp_path, name, text, labels=[known])] == [known, known]


def test_a_greek_question_mark_is_no_separator(tmp_path):
    """Its composed form is a semicolon."""
    assert read(tmp_path, "a.csv", "text;label\nΤι\u037e;1\n") == [Dialogue("Τι;", "1")]
