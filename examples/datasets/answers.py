"""Answer selection, in the copies of CNM's authors; https://github.com/wabyking/qnn.

WikiQA: Yang, Yih and Meek, EMNLP 2015. TrecQA, with its small training set: Wang, Smith and Mitamura, EMNLP 2007.
"""

from dataclasses import dataclass, field
from pathlib import Path

from examples.common.cli import InputError
from examples.datasets.sentences import locate, numbered_lines

FILES = {
    "wikiqa": {
        "QA/wiki/train.txt": "942d65db8ca780cf38905d403f17606274329a4f3c2037973ce6b3fabb0e61b2",
        "QA/wiki/dev.txt": "ef7b38990d479fbfae5a1cd4a01b75a7f0cc5c277d15c9cddb888c6f0197d543",
        "QA/wiki/test.txt": "957a23816df4c13056e0069fc30afbc6b56f676ba025b6c9c027fb71379e84e8",
    },
    "trecqa": {
        "QA/trec/train.txt": "22ef0ae33e2ad99868a5df705a4bd4368e6829d4bee0b0f45bf3492a9c67f32c",
        "QA/trec/dev.txt": "df789983556fc001ecfc4e81ef75475035fbf3dcba1fd434a11026b9b1835e00",
        "QA/trec/test.txt": "6eff6931c360ab4e6abc270262f747c593d3e1c8bbb78d945716fe23a1d2fef4",
    },
}


@dataclass(frozen=True)
class Question:
    text: str
    answers: list[str] = field(default_factory=list)
    correct: list[bool] = field(default_factory=list)


def read_answerable(path: Path) -> list[Question]:
    questions: dict[str, Question] = {}
    for number, line in numbered_lines(path):
        fields = [text.strip() for text in line.split("\t")]
        if len(fields) != 3 or fields[2] not in ("0", "1"):
            raise InputError(f"{path}, line {number}: expected a question, an answer and 0 or 1, with tabs between")
        question = questions.setdefault(fields[0], Question(fields[0]))
        question.answers.append(fields[1])
        question.correct.append(fields[2] == "1")
    if not any(len(set(question.correct)) == 2 for question in questions.values()):
        raise InputError(f"{path} has no question with both a correct and a wrong answer")
    return [question for question in questions.values() if any(question.correct)]


def read_questions(name: str, folder: Path | None) -> list[list[Question]]:
    """The training, validation and test questions that have a correct answer, which are the ones that papers score."""
    return [read_answerable(path) for path in locate(FILES[name], folder)]
