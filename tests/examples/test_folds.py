import pytest
import torch
from torch import nn

from examples.common.cli import InputError
from examples.common.folds import Fold, Heads, consecutive, cross_validation, score_majority, train_and_score
from examples.common.training import Schedule
from examples.common.words import word_table


@pytest.mark.parametrize("folds", [2, 5, 10])
def test_each_row_is_tested_once_and_repeats_stay_together(folds):
    keys = torch.randint(40, (200,))
    splits = cross_validation(keys.tolist(), folds)
    assert sorted(torch.cat([test for _, _, test in splits]).tolist()) == list(range(200))
    for split in splits:
        assert sum(map(len, split)) == 200
        assert sum(len(keys[rows].unique()) for rows in split) == len(keys.unique())


def test_too_few_rows_for_cross_validation():
    with pytest.raises(InputError, match=r"\b10\b.*\b2\b"):
        cross_validation(["a", "b"] * 20, 5)


def test_two_tasks_are_learned_and_named(trainer):
    x = torch.randn(300, 2).sign()
    labels = {"first": (x[:, 0] > 0).long(), "second": (x > 0).all(1).long()}
    fold = Fold(
        lambda rows: [x[rows]], lambda rows: {k: v[rows] for k, v in labels.items()}, *consecutive([200, 50, 50])
    )
    metrics = train_and_score(
        trainer, lambda: nn.Sequential(Heads(2, dict.fromkeys(labels, 2))), [fold], Schedule(9, 50, 0.2)
    )
    assert metrics == {"accuracy": 1, "f1": 1, "second_accuracy": 1, "second_f1": 1}
    assert score_majority([fold])["second_accuracy"] == pytest.approx(
        (labels["second"][250:] == 0).float().mean().item()
    )
    assert fold.without_test().test.tolist() == list(range(200, 250))


def test_word_table_numbers_pieces_and_pads(tiny_encoder):
    table = word_table(["a b a", "", "b"], tiny_encoder, 3, constant=0.5)
    assert table.ids.tolist() == [[1, 2, 1], [0, 0, 0], [2, 0, 0]]
    assert table.vectors[:, 0].tolist() == [0, 0.5, 0.5]
    assert table.vectors[1:, 1:].norm(dim=1).tolist() == pytest.approx([1, 1])
    assert table.pad(torch.tensor([1, 2])).tolist() == [[0], [2]]
    with pytest.raises(InputError, match=r"17.*18"):
        word_table(["a"], tiny_encoder, 18)
