"""A two-task model for test_training.py, which runs this file under torchrun."""

import os
import sys

import torch
from torch import nn

import qlayers as ql
from examples.common.cli import launch
from examples.common.training import Schedule, Split, Trainer


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(ql.ComplexEmbedding(20, 6), ql.Mixture(), ql.Measurement(6, 8))
        self.kind, self.amount, self.unused = nn.Linear(8, 2), nn.Linear(8, 1), nn.Linear(1, 1)

    def forward(self, ids):
        p = self.body(ids)
        return {"kind": self.kind(p), "amount": self.amount(p)[:, 0]}


def loss(output, target):
    return nn.functional.cross_entropy(output["kind"], target[0]) + nn.functional.mse_loss(output["amount"], target[1])


def train():
    trainer = Trainer(torch.device("cpu"), seed=1)
    ids = torch.randint(20, (37, 3))
    data = Split(torch.arange(37), lambda rows: ([ids[rows]], (ids[rows, 0] % 2, ids[rows].float().mean(1) / 20)))
    model = TwoTasks()
    history = trainer.fit(model, data, Schedule(3, batch_size=8, anneal=True, max_gradient_norm=1), loss=loss)
    result = {
        "history": history,
        "weights": model.state_dict(),
        "outputs": trainer.predict(model, data, batch_size=8),
        "fewer batches than processes": trainer.predict(model, data[:3]),
    }
    return trainer, result


def main():
    trainer, result = train()
    torch.save(result, f"{sys.argv[1]}/{trainer.accelerator.process_index}.pt")


if __name__ == "__main__":
    launch(main)
    os._exit(0)  # gloo's threads sometimes abort an ordinary exit
