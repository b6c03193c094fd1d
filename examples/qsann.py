"""QSANN: a word's vector gives the angles of a circuit, and three learned circuits give its query, key and value.

Li, Zhao and Wang, "Quantum Self-Attention Neural Networks for Text Classification", arXiv 2205.05625.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import qlayers.functional as F
from examples.common.cli import InputError, launch, positive
from examples.common.folds import Tasks, score_majority, train_and_score
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import Metrics, publish
from examples.common.training import Schedule, Trainer
from examples.datasets.sentences import FILES
from examples.qpdn import WORD_DROPOUT, DropWords, prepare

SCHEDULE = Schedule(epochs=10, batch_size=64, learning_rate=1e-2, anneal=True)
QUBITS, MOST_QUBITS = 4, 12


def ansatz(qubits: int, first: int) -> list[Any]:
    """RX and RY on each qubit, a ring of CNOTs, and RY again, by the 3n angles from slot `first` on."""
    rx, ry, last = (
        [(name, (wire,), first + row * qubits + wire) for wire in range(qubits)]
        for row, name in enumerate(("rx", "ry", "ry"))
    )
    return [*rx, *ry, *[("cnot", (wire, (wire + 1) % qubits)) for wire in range(qubits)], *last]


class QuantumAttention(nn.Module):
    """Words `[B, L, 3n]` attend by exp(−(⟨Z₀⟩_query − ⟨Z₀⟩_key)²) to values that are each qubit's ⟨X⟩, ⟨Y⟩ and ⟨Z⟩."""

    def __init__(self, qubits: int) -> None:
        super().__init__()
        self.qubits = qubits
        self.gates = [*[("h", (wire,)) for wire in range(qubits)], *ansatz(qubits, 0), *ansatz(qubits, 3 * qubits)]
        self.angles = nn.Parameter(0.1 * torch.randn(3, 3 * qubits))  # of the query's, key's and value's circuits

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        kets = F.circuit(self.gates, words, self.angles[:, None, None])  # [3, B, L, 2ⁿ]
        query, key, values = F.pauli_expectations(kets, "zxy")
        return F.masked_softmax(-(query[..., :1] - key[:, None, :, 0]).square(), mask[:, None]) @ values


class ClassicalAttention(nn.Module):
    """The classical counterpart: linear maps give the query, key and value, and dot products give the scores."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.maps = nn.Linear(dim, 3 * dim, bias=False)

    def forward(self, words: Tensor, mask: Tensor) -> Tensor:
        query, key, values = self.maps(words).chunk(3, -1)
        return F.masked_softmax(query @ key.mT, mask[:, None]) @ values


class Classifier(nn.Module):
    """Adds to each word what it attends to, and averages over the sentence. Without attention, it is the baseline."""

    def __init__(self, vectors: Tensor, classes: int, attention: nn.Module | None) -> None:
        super().__init__()
        self.words = nn.Embedding.from_pretrained(vectors.clone(), freeze=False, padding_idx=0)
        self.attention, self.head = attention, nn.Linear(vectors.shape[1], classes)

    def forward(self, ids: Tensor) -> Tasks:
        words, mask = self.words(ids), ids != 0
        if self.attention is not None:
            words = words + self.attention(words, mask)
        return {"class": self.head((words * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp_min(1))}


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = dataset_parser("qsann", __doc__, list(FILES))
    parser.add_argument(
        "--qubits", type=positive, default=QUBITS, help="a word has 3 angles each (default: %(default)s)"
    )
    args = parser.parse_args(argv)
    if not 2 <= args.qubits <= MOST_QUBITS:
        raise InputError(f"--qubits must be from 2 to {MOST_QUBITS}, not {args.qubits}")
    args.dim, args.split_repeats = 3 * args.qubits, False
    trainer = Trainer(args.device, args.seed)
    vectors, classes, folds = prepare(args)
    schedule, drop = chosen_schedule(args, SCHEDULE), DropWords(WORD_DROPOUT.get(args.dataset, 0.25))

    def score(attention: Callable[[], nn.Module | None]) -> Metrics:
        return train_and_score(
            trainer, lambda: nn.Sequential(drop, Classifier(vectors, classes, attention())), folds, schedule
        )

    return publish(
        args,
        trainer,
        model=("QSANN", score(lambda: QuantumAttention(args.qubits))),
        baseline=("mean of the words", score(lambda: None)),
        others={"classical attention": score(lambda: ClassicalAttention(args.dim))},
        majority=score_majority(folds),
    )


if __name__ == "__main__":
    launch(main)
