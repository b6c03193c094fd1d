import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from examples import emotion_vectors as emotions
from examples.common.cli import InputError
from examples.datasets.goemotions import read_ekman, read_goemotions


@pytest.fixture
def labelled():
    """Soft labels, and members of three categories; some texts belong to two."""
    torch.manual_seed(0)
    members = torch.eye(3, dtype=torch.bool).repeat(6, 1)
    members[:4, 0] = True
    return (2 * torch.randn(18, 3) + members).softmax(1), members


def test_a_category_is_the_least_squares_centre_of_its_examples(labelled):
    soft_labels, members = labelled
    for centre, rows in zip(emotions.centres(soft_labels, members), members.T, strict=True):
        solution = torch.linalg.lstsq(torch.ones(int(rows.sum()), 1), soft_labels[rows]).solution
        torch.testing.assert_close(centre, solution[0])


def test_states_hold_the_centres_on_their_diagonals_and_compare_by_fidelity(labelled):
    rho = emotions.category_states(*labelled).to_dense()
    torch.testing.assert_close(rho.diagonal(dim1=1, dim2=2).real, emotions.centres(*labelled))
    matrices = rho.numpy().astype(complex)
    textbook = [[np.trace(sqrtm(sqrtm(a) @ b @ sqrtm(a))).real ** 2 for b in matrices] for a in matrices]
    fidelity = emotions.state_similarity(*labelled)
    np.testing.assert_allclose(fidelity, textbook, atol=1e-5)
    assert (fidelity <= emotions.diagonal_similarity(*labelled) + 1e-6).all()  # measuring can only raise a fidelity


def test_the_map_and_its_scores():
    names = [*emotions.BASIC, "rage", "glee"]
    groups = {name: name for name in emotions.BASIC} | {"rage": "anger", "glee": "joy"}
    perfect = torch.tensor([[float(groups[a] == groups[b]) for b in names] for a in names])
    assert emotions.nearest_basic(perfect, names) == {"rage": "anger", "glee": "joy"}
    assert emotions.judge(perfect, names, groups) == {"mapping": 1, "pair_auc": 1}
    assert emotions.judge(perfect, names, groups | {"glee": "fear"})["mapping"] == 0.5
    assert emotions.pair_correlation(perfect, 9 * torch.eye(8) - perfect) == pytest.approx(-1)


def test_an_emotion_without_examples_is_refused():
    with pytest.raises(InputError, match=r"training.*fear"):
        emotions.make_corpus([[("yay", ["joy"])]] * 3, ["fear", "joy"], encoder=None, quick=False)


def test_the_reader_gives_the_published_counts(data_root):
    splits = read_goemotions(data_root / "goemotions")
    assert list(map(len, splits)) == [43410, 5426, 5427]
    assert sum(len(labels) > 1 for _, labels in splits[0]) == 7102
    assert len(read_ekman(data_root / "goemotions")) == 27


def test_planted_kinship_is_found_and_drawn(tmp_path, tiny_encoder, monkeypatch):
    """Each emotion has its letter, but a quarter of the texts of rage and glee have that of anger and joy."""
    groups = {name: name for name in emotions.BASIC} | {"rage": "anger", "glee": "joy"}
    letters = dict(zip(groups, "abcdefgh", strict=True))
    texts = [(f"{letters[word]} " * 3, [name]) for name in groups for word in (name, name, name, groups[name])]
    monkeypatch.setattr(emotions, "read_goemotions", lambda folder: [160 * texts, texts, texts])
    monkeypatch.setattr(emotions, "read_second_corpus", lambda *folders: [texts] * 3)
    monkeypatch.setattr(emotions, "read_ekman", lambda folder: groups)
    options = ["--quantum", "--epochs", "2", "--plot", str(tmp_path / "emotions.svg")]
    report = emotions.main(["--encoder", tiny_encoder, *options])
    assert report["metrics"]["accuracy"] == 30 / 32 and report["majority"]["accuracy"] == 1 / 8
    assert report["nearest_basic"] == {"rage": "anger", "glee": "joy"} and report["metrics"]["pair_auc"] > 0.9
    np.testing.assert_allclose(np.diagonal(report["similarity"]), 1, atol=1e-4)
    assert "glee" in (tmp_path / "emotions.svg").read_text()
