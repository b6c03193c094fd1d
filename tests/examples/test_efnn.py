import json
import math

import pytest
import torch

from examples.common import opinions
from examples.common.cli import InputError
from examples.datasets import mosi
from examples.efnn import command as efnn

SIZES = (4, 5, 6)


def modalities():
    return [torch.randn(3, 7, size) for size in SIZES]


def test_the_model_is_its_equations():
    model, inputs, mask = efnn.EFNN(SIZES, 3).eval(), modalities(), torch.arange(7) < torch.tensor([[7], [2], [4]])
    text, video, audio = (encode(x * mask[..., None]) for encode, x in zip(model.encoders, inputs, strict=True))
    outcomes = []
    for layer, (x, y) in zip(model.gates, [(text, video), (text, audio), (video, audio)], strict=True):
        psi = (layer.gate * x[..., :, None] * y[..., None, :]).flatten(-2)
        outcomes.append((psi / psi.norm(dim=-1, keepdim=True) @ model.measurement.vectors.mH).abs() ** 2)
    pooled = (torch.stack(outcomes) * mask[..., None]).amax((0, 2))
    inputs = [x.masked_fill(~mask[..., None], math.nan) for x in inputs]
    torch.testing.assert_close(model(inputs, mask), model.classifier(pooled))


def test_only_the_gates_entangle():
    for entangled in (True, False):
        pairs = efnn.EFNN(SIZES, 1, entangled).pairs(modalities())
        entropies = torch.stack([efnn.F.entanglement_entropy(pair) for pair in pairs])
        assert (entropies > 1).all() if entangled else not entropies.any()


def test_noise_reaches_training_rows_alone_and_padding_is_zero():
    tables, rows = tuple(torch.randn(6, size) for size in SIZES), torch.arange(6)
    data = mosi.Utterances([""] * 6, rows // 3, tables, rows % 2, rows[:3], rows[3:])
    for found, table in zip(opinions.features(data, rows), tables, strict=True):
        assert (found == table).all(1).tolist() == [False] * 3 + [True] * 3
    (text, _, _), mask = opinions.among_neighbours(data, 1).inputs(torch.tensor([3]))
    assert mask.tolist() == [[False, True, True]]
    assert not text[0, 0].any()
    assert torch.equal(text[0, 1:, :-1], tables[0][3:5])
    assert (text[0, :, -1] > 0).tolist() == [False, True, False]


def test_a_quick_run_learns_reports_and_plots(data_root, tmp_path):
    files = ["--report", str(tmp_path / "report.json"), "--plot", str(tmp_path / "pairs.png")]
    efnn.main(["--data", str(data_root / "mosi"), "--quick", "--device", "cpu", *files])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["accuracy"] > 0.7
    assert {"text alone", "EFNN without entanglement"} < set(report["others"])
    assert all(0 < value < math.log(efnn.DIM) for value in report["mean_entropies"].values())
    assert (tmp_path / "pairs.png").read_bytes().startswith(b"\x89PNG")


def test_word_aligned_features_need_a_folder():
    with pytest.raises(InputError, match=r"(?s)valid_word_aligned\.npz.*--data"):
        efnn.main(["--dataset", "mosi-words"])
