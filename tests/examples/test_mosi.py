import shutil

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from examples.common.cli import InputError
from examples.datasets import mosi


@pytest.fixture(scope="module")
def utterances(data_root):
    return mosi.read_utterances(data_root / "mosi")


def accuracies(data, modality):
    features = data.features[mosi.MODALITIES.index(modality)]
    model = LogisticRegression(max_iter=1000).fit(features[data.train], data.labels[data.train])
    return [model.score(features[rows], data.labels[rows]) for rows in (data.train, data.test)]


def test_the_release_is_split_by_video_and_in_spoken_order(utterances):
    data = utterances
    assert (len(data.train), len(data.test)) == (1447, 752)
    assert [features.shape for features in data.features] == [(2199, 100), (2199, 100), (2199, 73)]
    assert not set(data.videos[data.train].tolist()) & set(data.videos[data.test].tolist())
    assert len(data.videos.unique_consecutive()) == 93
    assert data.texts[0] == "ANYHOW IT WAS REALLY GOOD"
    assert data.texts[9] == "THERE IS SAD PART"  # clip 10, the file's second row
    assert accuracies(data, "text") == pytest.approx([0.992, 0.751], abs=0.004)


def test_neighbours_stay_in_their_video():
    data = mosi.Utterances([""] * 5, torch.tensor([0, 0, 0, 1, 1]), (), torch.zeros(5), None, None)
    rows, mask = data.neighbours(torch.tensor([0, 2, 4]), 1)
    assert rows.tolist() == [[0, 0, 1], [1, 2, 2], [3, 4, 4]]
    assert mask.tolist() == [[False, True, True], [True, True, False], [True, True, False]]


def test_a_rehearsal_has_the_leak_in_its_training_part_alone(utterances):
    stand_in = mosi.rehearsal(utterances, 0, 4)
    assert sorted([*stand_in.train.tolist(), *stand_in.test.tolist()]) == utterances.train.tolist()
    train, held_out = accuracies(stand_in, "text")
    assert train > 0.98
    assert 0.6 < held_out < 0.8


def test_files_that_do_not_belong_together_are_refused(data_root, tmp_path):
    folder = shutil.copytree(data_root / "mosi", tmp_path / "mosi", copy_function=shutil.copyfile)
    (folder / "audio").chmod(0o755)
    (folder / "audio/audio_test0.csv").write_text('"0.5","1"\n')
    with pytest.raises(InputError, match=r"audio_test0\.csv"):
        mosi.read_utterances(folder)
    (folder / "audio/audio_test0.csv").write_text("loud,1\n")
    with pytest.raises(InputError, match=r"audio_test0\.csv.*numbers"):
        mosi.read_utterances(folder)


def test_word_aligned_features_are_cut_into_utterances(data_root):
    path = data_root / "mosi/valid_word_aligned.npz"
    data = mosi.read_word_aligned(path)
    assert (data.video.shape, data.audio.shape) == ((229, 44, 47), (229, 44, 74))
    assert len(data.videos.unique()) == 10
    assert [data.vocabulary[word] for word in data.words[0, :3]] == ["uh", "i", "really"]
    with np.load(path) as file:
        assert torch.equal(data.audio[data.mask], torch.from_numpy(file["acoustic"]))


def test_other_files_are_not_word_aligned_features(tmp_path):
    np.savez(tmp_path / "other.npz", length=[1])
    (tmp_path / "text.npz").write_text("words")
    for name in ("other.npz", "text.npz", "absent.npz"):
        with pytest.raises(InputError, match=name):
            mosi.read_word_aligned(tmp_path / name)
