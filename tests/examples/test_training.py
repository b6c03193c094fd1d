import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from examples.common.cli import make_parser
from examples.common.report import classification_metrics, majority_metrics, publish
from examples.common.training import Schedule, Split
from tests.examples import two_tasks


def line(rows=65):
    x = torch.randn(rows, 1)
    return Split.of_tensors([x], 3 * x + 1)


def test_fits_a_regression(trainer):
    model = nn.Linear(1, 1)
    trainer.fit(model, line(), Schedule(40, 16, learning_rate=0.2, anneal=True), loss=nn.functional.mse_loss)
    assert (model.weight.item(), model.bias.item()) == pytest.approx((3, 1), abs=0.01)


def test_keeps_the_best_epoch_and_never_gives_batch_norm_one_row(trainer):
    model, data = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 1)), line(65)
    seen = []

    def validate():
        seen.append(trainer.predict(model, data))
        return [0.1, 0.9, 0.5][len(seen) - 1]

    history = trainer.fit(model, data, Schedule(3, 64), loss=nn.functional.mse_loss, validate=validate)
    assert [epoch["score"] for epoch in history] == [0.1, 0.9, 0.5]
    assert torch.equal(trainer.predict(model, data), seen[1]) and not torch.equal(seen[1], seen[2])


def test_a_diverged_model_is_not_reported(trainer):
    with pytest.raises(FloatingPointError, match="epoch 1"):
        trainer.fit(nn.Linear(1, 1), line(), Schedule(2), loss=lambda output, _: output.sum() * torch.nan)


def test_two_processes_train_as_one(tmp_path, pytestconfig):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", two_tasks.__name__, tmp_path]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=600)
    _, expected = two_tasks.train()
    for process in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{process}.pt"), expected, atol=1e-5, rtol=1e-4)


def test_report(trainer, tmp_path, capsys):
    args = make_parser("x", None).parse_args(["--report", str(tmp_path / "new" / "report.json")])
    metrics = classification_metrics([0, 0, 0, 1], [0, 0, 1, 1])
    assert metrics == pytest.approx({"accuracy": 0.75, "precision": 0.875, "recall": 0.75, "f1": 23 / 30})
    majority = majority_metrics([1, 1, 0], [0, 0, 0, 1])
    publish(args, trainer, model=("net", metrics), baseline=("line", {"accuracy": 0.5}), majority=majority)
    report = json.loads(args.report.read_text())
    assert [report[key]["accuracy"] for key in ("metrics", "baseline", "majority")] == [0.75, 0.5, 0.25]
    assert "0.750" in capsys.readouterr().out


@pytest.mark.parametrize("option", [["--device", "abacus"], ["--device", "cuda:99"], ["--seed=-1"], ["--report", "."]])
def test_bad_options_stop_before_any_work(option, capsys):
    with pytest.raises(SystemExit):
        make_parser("x", None).parse_args(option)
    assert f"argument {option[0].split('=')[0]}" in capsys.readouterr().err
