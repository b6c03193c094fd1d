import itertools
import zipfile

import pytest
import torch

from examples import cesta
from examples.common.cli import InputError
from examples.datasets.dailydialog import read_archive, read_dailydialog
from examples.datasets.meld import EMOTIONS

MASK = torch.tensor([[True] * 4, [True, True, False, False]])
SPEAKERS = torch.tensor([[5, 9, 5, 5], [9, 5, 5, 5]])


def make(quantum=False):
    """A model, and the inputs of two conversations of four and two turns."""
    torch.manual_seed(0)
    model = cesta.CESTa(6, classes=3, quantum=quantum, width=8).eval()
    for scores in model.crf.parameters():
        torch.nn.init.normal_(scores)
    token_mask = torch.arange(5) < torch.tensor([5, 1, 3, 2, 4, 2])[:, None]
    return model, (torch.randn(6, 5, 6), token_mask, SPEAKERS, MASK)


@torch.no_grad()
def test_the_crf_against_brute_force():
    model, inputs = make()
    crf, truth, loss, best = model.crf, [(2, 0, 0, 1), (1, 2)], 0, []
    for e, labels in zip(model.emissions(*inputs), truth, strict=True):
        scores = {
            path: crf.start_transitions[path[0]]
            + sum(e[t, y] for t, y in enumerate(path))
            + sum(crf.transitions[pair] for pair in itertools.pairwise(path))
            + crf.end_transitions[path[-1]]
            for path in itertools.product(range(3), repeat=len(labels))
        }
        loss += torch.stack(list(scores.values())).logsumexp(0) - scores[labels]
        best += max(scores, key=scores.get)
    torch.testing.assert_close(model(*inputs, torch.tensor(truth[0] + truth[1])), loss / 6)
    assert model(*inputs).tolist() == best != model.emissions(*inputs).argmax(-1)[MASK].tolist()


def test_each_speaker_is_followed_alone_and_within_one_conversation():
    model, _ = make()
    u = torch.randn(6, 8)
    context = model.speaker_context(u, SPEAKERS, MASK)
    for turns in ([0, 2, 3], [1], [4], [5]):
        torch.testing.assert_close(context[turns], model.speaker_lstm(u[turns])[0])


@pytest.mark.parametrize("quantum", [False, True])
def test_padding_of_tokens_and_turns_changes_nothing(quantum):
    model, (tokens, token_mask, speakers, mask) = make(quantum)
    alone = model.emissions(
        tokens[4:, :4] * token_mask[4:, :4, None], token_mask[4:, :4], speakers[1:, :2], mask[1:, :2]
    )
    torch.testing.assert_close(model.emissions(tokens, token_mask, speakers, mask)[1, :2], alone[0])


def test_emotion_f1_gives_no_credit_for_neutral():
    assert cesta.emotion_metrics([0, 0, 0, 1, 2], [0, 0, 1, 1, 0])["emotion_f1"] == 0.5


def test_dailydialogs_labels_and_speakers(tmp_path):
    with zipfile.ZipFile(tmp_path / "test.zip", "w") as archive:
        archive.writestr("test/dialogues_test.txt", "Hi __eou__ Go ! __eou__ Oh __eou__\nA __eou__ B __eou__\n")
        archive.writestr("test/dialogues_emotion_test.txt", "4 1 6 \n0 \n")
    [turns] = read_archive(tmp_path / "test.zip", "test")
    expected = [("Hi", "A", "joy"), ("Go !", "B", "anger"), ("Oh", "A", "surprise")]
    assert [(turn.text, turn.speaker, EMOTIONS[turn.emotion]) for turn in turns] == expected
    with pytest.raises(InputError, match=r"test\.zip.*dialogues_train"):
        read_archive(tmp_path / "test.zip", "train")


def test_dailydialog_has_the_published_counts(data_root):
    splits = read_dailydialog(data_root / "dailydialog")
    assert [sum(map(len, split)) for split in splits] == [87170 - 11, 8069, 7740]
