import json

import torch

import qlayers as ql
from examples import quickstart


def test_the_naive_rival_computes_the_same():
    net = quickstart.DigitNet()
    torch.nn.init.normal_(net.embedding.phase)
    batch = torch.arange(quickstart.PIXELS).expand(3, -1), torch.rand(3, quickstart.PIXELS)
    torch.testing.assert_close(net.probabilities(*batch), net.naive_probabilities(*batch))


def test_learns_the_digits(tmp_path, capsys):
    quickstart.main(["--quick", "--device", "cpu", "--report", str(tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["accuracy"] > 0.9 and report["majority"]["accuracy"] < 0.11
    printed = capsys.readouterr().out
    assert ql.active_backend() in printed and f"{report['metrics']['accuracy']:.3f}" in printed
