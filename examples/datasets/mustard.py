"""MUStARD: 690 utterances from sitcoms, half of them sarcastic, with their context and speakers.

Castro, Hazarika, Pérez-Rosas, Zimmermann, Mihalcea and Poria, ACL 2019; https://github.com/soujanyaporia/MUStARD.
"""

import json
from pathlib import Path

from examples.common.cli import InputError
from examples.common.files import DataFile, read_text
from examples.datasets.dialogues import Dialogue, Fold
from examples.datasets.user_files import as_text, as_texts

CLIPS = DataFile(
    "sarcasm_data.json",
    "https://raw.githubusercontent.com/soujanyaporia/MUStARD/b34b5134beeec42a36cdac79330637de9cc9894e"
    "/data/sarcasm_data.json",
    "ec9533032c5f143f197cb5fa5d4b29ab9bf56a20b0dc05d5b31d052f5957d39c",
)
FOLDS = Path(__file__).with_name("mustard_folds.json")


def read_mustard(folder: Path | None, hold_out_friends: bool = False) -> tuple[list[Dialogue], list[Fold]]:
    """The clips, and the five official folds or the one speaker-independent split, which tests on Friends."""
    path = CLIPS.locate(folder)
    try:
        clips = list(json.loads(read_text(path)).values())  # the folds number the clips in the file's order
        dialogues = [
            Dialogue(
                clip["utterance"],
                "sarcastic" if clip["sarcasm"] else "not sarcastic",
                as_texts(clip["context"], "context"),
                as_text(clip["speaker"], "speaker"),
                as_texts(clip["context_speakers"], "context_speakers"),
            )
            for clip in clips
        ]
        friends = [row for row, clip in enumerate(clips) if clip["show"] == "FRIENDS"]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not MUStARD's file: {error!r}") from error
    official = json.loads(read_text(FOLDS))["test"]
    if len(clips) != (expected := sum(map(len, official))):
        raise InputError(f"{path} has {len(clips)} clips, but MUStARD's folds are for {expected}")
    tests = [friends] if hold_out_friends else official
    return dialogues, [(sorted(set(range(len(clips))) - set(test)), test) for test in tests]
