"""CNM: questions and answers are matched by measuring the mixtures of their words in sliding windows.

Li, Wang and Melucci, "CNM: An Interpretable Complex-valued Network for Matching", NAACL 2019.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qlayers as ql
import qlayers.functional as F
from examples.common.cli import launch, positive
from examples.common.folds import consecutive
from examples.common.options import chosen_schedule, dataset_parser, thinned
from examples.common.report import Metrics, mean_metrics, publish
from examples.common.training import Batch, Schedule, Split, Trainer
from examples.common.words import WordTable, word_table
from examples.datasets.answers import FILES, Question, read_questions

SCHEDULE = Schedule(epochs=6, batch_size=32, learning_rate=1e-3)
DIM, OPERATORS = 50, 300
WINDOWS = (1, 2, 3, 4)
MARGIN = 0.1


class Matcher(nn.Module):
    """Scores answers `[B, A, L]` by the cosine between their features and those of the question `[B, L]`."""

    def features(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, question: Tensor, answers: Tensor) -> Tensor:
        return torch.cosine_similarity(self.features(question)[:, None], self.features(answers), dim=-1)


class CNM(Matcher):
    def __init__(self, vectors: Tensor, operators: int) -> None:
        super().__init__()
        self.words = ql.ComplexEmbeddingMixture.from_pretrained(vectors, freeze=False, padding_idx=0, window=WINDOWS)
        self.measurement = ql.Measurement(vectors.shape[1], operators)

    def features(self, ids: Tensor) -> Tensor:
        rho = self.words(ids, "norm")  # [..., L, W, D, D]; words with longer vectors get more weight
        return self.measurement(rho, max_over=ids != 0).flatten(-2)


class PooledWords(Matcher):
    """The baseline: the same trainable word vectors, a dense layer as wide as the measurement, and max pooling."""

    def __init__(self, vectors: Tensor, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding.from_pretrained(vectors.clone(), freeze=False, padding_idx=0)
        self.hidden = nn.Sequential(nn.Linear(vectors.shape[1], width), nn.ReLU())

    def features(self, ids: Tensor) -> Tensor:
        return F.masked_max(self.hidden(self.words(ids)), ids != 0)


def triplet_hinge(scores: Tensor, _: object) -> Tensor:
    """The hinge loss on the scores `[B, 2]` of a correct and a wrong answer."""
    return (MARGIN - scores[:, 0] + scores[:, 1]).relu().mean()


def ranking_metrics(scores: Tensor, questions: Sequence[Question]) -> Metrics:
    """MAP and MRR from the concatenated scores of all answers. `clean` leaves out questions with no wrong answer.

    A tie goes to the wrong answer, since the files tend to list the correct ones first.
    """
    every, clean = [], []
    for question, own in zip(questions, scores.split([len(each.answers) for each in questions]), strict=True):
        ranked = sorted(zip((-own).tolist(), question.correct, strict=True))
        ranks = [rank for rank, (_, correct) in enumerate(ranked, 1) if correct]
        precision = sum(found / rank for found, rank in enumerate(ranks, 1)) / len(ranks)
        every.append({"map": precision, "mrr": 1 / ranks[0]})
        if not all(question.correct):
            clean.append(every[-1])
    return mean_metrics(every) | {f"clean_{name}": value for name, value in mean_metrics(clean or every).items()}


class Pairs:
    """Questions whose texts are the rows `texts` of a word table: each question, followed by its answers."""

    def __init__(self, questions: list[Question], table: WordTable, texts: Tensor) -> None:
        self.questions, self.table = questions, table
        self.asked: dict[int, int] = {}  # answer -> question
        self.rivals: dict[int, list[int]] = {}  # correct answer -> the wrong answers to its question
        for question, rows in zip(questions, texts.split([1 + len(each.answers) for each in questions]), strict=True):
            first, *answers = rows.tolist()
            self.asked |= dict.fromkeys(answers, first)
            if wrong := [row for row, correct in zip(answers, question.correct, strict=True) if not correct]:
                self.rivals |= {row: wrong for row in answers if row not in wrong}

    def batch(self, answers: list[list[int]]) -> Batch:
        questions = torch.tensor([self.asked[rows[0]] for rows in answers])
        return [self.table.pad(questions), self.table.pad(torch.tensor(answers))], ()

    def triplets(self) -> Split:
        """Pairs each correct answer with a wrong one, which is drawn again each time."""
        return Split(
            torch.tensor(list(self.rivals)),
            lambda rows: self.batch([[row, random.choice(self.rivals[row])] for row in rows.tolist()]),
        )

    def score(self, trainer: Trainer, model: Matcher) -> Metrics:
        pairs = Split(torch.tensor(list(self.asked)), lambda rows: self.batch(rows[:, None].tolist()))
        return ranking_metrics(trainer.predict(ql.freeze(model), pairs)[:, 0], self.questions)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = dataset_parser("cnm", __doc__, list(FILES))
    parser.add_argument("--dim", type=positive, default=DIM, help="of a word's state (default: %(default)s)")
    parser.add_argument(
        "--operators", type=positive, default=OPERATORS, help="measurement vectors (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    trainer = Trainer(args.device, args.seed)
    parts = [
        thinned(part, args, count)
        for part, count in zip(read_questions(args.dataset, args.data), (90, 10, 20), strict=True)
    ]
    texts = [[text for question in part for text in (question.text, *question.answers)] for part in parts]
    table = word_table([text for part in texts for text in part], args.encoder, args.dim)
    train, validation, test = (
        Pairs(part, table, rows) for part, rows in zip(parts, consecutive([len(part) for part in texts]), strict=True)
    )
    test = validation if args.validate else test

    def train_and_score(model: Matcher) -> Metrics:
        trainer.fit(
            model,
            train.triplets(),
            chosen_schedule(args, SCHEDULE),
            loss=triplet_hinge,
            validate=lambda: validation.score(trainer, model)["map"],
            title=type(model).__name__,
        )
        return test.score(trainer, model)

    in_order = {"order in the article": ranking_metrics(-torch.arange(len(test.asked)), test.questions)}
    return publish(
        args,
        trainer,
        model=("CNM", train_and_score(CNM(table.vectors, args.operators))),
        baseline=("pooled words", train_and_score(PooledWords(table.vectors, args.operators))),
        others=in_order if args.dataset == "wikiqa" else None,  # TrecQA's files are sorted by label
    )


if __name__ == "__main__":
    launch(main)
