"""MUStARD++: 1,202 utterances from sitcoms, half of them sarcastic, with their context and a valence from 1 to 9.

Ray, Mishra, Nunna and Bhattacharyya, LREC 2022; https://github.com/cfiltnlp/MUStARD_Plus_Plus. Text only; no split.
"""

from itertools import groupby
from pathlib import Path

from examples.common.cli import InputError
from examples.common.files import DataFile, parsing, read_table
from examples.datasets.dialogues import Dialogue

SCENES = DataFile(
    "mustard++_text.csv",
    "https://raw.githubusercontent.com/cfiltnlp/MUStARD_Plus_Plus/723267b3543ee51a3c0d628d6e45172d8261d875"
    "/mustard%2B%2B_text.csv",
    "b134fa60bc4d0d7ba4c08953402dd298731670b9337f8bb2bad693e1890f6e4e",
)
LABELS = {"1": "sarcastic", "0": "not sarcastic"}
NEUTRAL_VALENCE = 5


def read_mustard_pp(folder: Path | None) -> list[tuple[Dialogue, int]]:
    """Each scene with its sentiment: 0, 1 or 2 for a valence below, at or above the middle of the scale."""
    path, scenes = SCENES.locate(folder), []
    with parsing(path, "MUStARD++'s scenes, each ending in a labelled turn"):
        rows = read_table(path, "SCENE", "SENTENCE", "SPEAKER", "Sarcasm", "Valence")
        for _, turns in groupby(rows, lambda row: row["SCENE"]):
            *context, last = turns
            texts, speakers = (tuple(turn[column] for turn in context) for column in ("SENTENCE", "SPEAKER"))
            valence = int(last["Valence"])
            dialogue = Dialogue(last["SENTENCE"], LABELS[last["Sarcasm"]], texts, last["SPEAKER"], speakers)
            scenes.append((dialogue, (valence >= NEUTRAL_VALENCE) + (valence > NEUTRAL_VALENCE)))
    if not scenes:
        raise InputError(f"{path} has no scenes")
    return scenes
