"""Tag every turn of a conversation with its emotion, as one sequence: CESTa (Wang et al., SIGDIAL 2020).

A CNN encodes each utterance. A Transformer and a BiLSTM give the global context, an LSTM follows each speaker, and a
CRF scores the whole sequence of emotions. The sizes and the linear-chain CRF are reconstructed, and the CNN reads the
tokens of a frozen encoder.

--quantum replaces the CNN with a mixture of the utterance's tokens and its measurement.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from sklearn.metrics import f1_score
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torchcrf import CRF

import qlayers as ql
from examples.common.cli import launch
from examples.common.conversations import encode_conversations, spread
from examples.common.linear import fit_linear
from examples.common.options import chosen_schedule, dataset_parser
from examples.common.report import Metrics, classification_metrics, publish
from examples.common.training import Batch, Schedule, Split, Trainer
from examples.datasets import dailydialog
from examples.datasets.meld import EMOTIONS, read_meld

DROPOUT = 0.3
# Each data set's reader, its training schedule, and the metric that its papers report.
DATASETS = {
    "meld": (read_meld, Schedule(6, 8, 1e-3, weight_decay=0.05, anneal=True), "f1"),
    "dailydialog": (dailydialog.read_dailydialog, Schedule(2, 16, 1e-3, weight_decay=0.05, anneal=True), "emotion_f1"),
}


class Convolution(nn.Module):
    """Encodes an utterance as the maximum of each filter over its windows of three tokens."""

    def __init__(self, token_dim: int, width: int) -> None:
        super().__init__()
        self.filters = nn.Conv1d(token_dim, width, 3, padding=1)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        windows = self.filters((tokens * mask[..., None]).mT).relu()
        return (windows * mask[:, None]).amax(2)


class MeasuredMixture(nn.Module):
    """Encodes an utterance as the probabilities ⟨v_g|ρ|v_g⟩ of its tokens' density matrix."""

    def __init__(self, token_dim: int, width: int, dim: int = 32) -> None:
        super().__init__()
        self.project, self.mixture = nn.Linear(token_dim, 2 * dim), ql.Mixture()
        self.measure = nn.Sequential(ql.Measurement(dim, width, scaled=True), nn.LayerNorm(width))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        kets = torch.complex(*self.project(tokens).chunk(2, -1))
        return self.measure(self.mixture(kets, "norm", mask))


class CESTa(nn.Module):
    """The U utterances of a batch come concatenated, as `[U, ...]`. `mask` `[B, T]` places them in conversations."""

    def __init__(self, token_dim: int, classes: int, quantum: bool, width: int = 128) -> None:
        super().__init__()
        self.utterance = (MeasuredMixture if quantum else Convolution)(token_dim, width)
        self.transformer = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)
        self.bilstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.speaker_lstm = nn.LSTM(width, width // 2, batch_first=True)
        self.dense, self.dropout = nn.Linear(width + width // 2, classes), nn.Dropout(DROPOUT)
        self.crf = CRF(classes, batch_first=True)

    def global_context(self, u: Tensor, mask: Tensor) -> Tensor:
        attended = self.transformer(spread(u, mask), src_key_padding_mask=~mask)
        packed = pack_padded_sequence(attended, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.bilstm(packed)[0], batch_first=True)[0][mask]

    def speaker_context(self, u: Tensor, speakers: Tensor, mask: Tensor) -> Tensor:
        """Runs the LSTM separately over each speaker's own turns."""
        earlier = (speakers[:, :, None] == speakers[:, None]).tril(-1).sum(2)[mask]
        voice = torch.stack([mask.nonzero()[:, 0], speakers[mask]]).unique(dim=1, return_inverse=True)[1]
        monologues = u.new_zeros(int(voice.max()) + 1, int(earlier.max()) + 1, u.shape[1])
        return self.speaker_lstm(monologues.index_put((voice, earlier), u))[0][voice, earlier]

    def emissions(self, tokens: Tensor, token_mask: Tensor, speakers: Tensor, mask: Tensor) -> Tensor:
        u = self.dropout(self.utterance(tokens, token_mask))
        g, s = self.global_context(u, mask), self.speaker_context(u, speakers, mask)
        return spread(self.dense(self.dropout(torch.cat([g, s], 1))), mask)

    def forward(
        self, tokens: Tensor, token_mask: Tensor, speakers: Tensor, mask: Tensor, labels: Tensor | None = None
    ) -> Tensor:
        """With `labels` `[U]`, returns the CRF loss per turn. Without them, returns the Viterbi labels `[U]`."""
        e = self.emissions(tokens, token_mask, speakers, mask)
        if labels is not None:
            return -self.crf(e, spread(labels, mask), mask, reduction="token_mean")
        return torch.tensor([label for path in self.crf.decode(e, mask) for label in path])


def emotion_metrics(labels: ArrayLike, predicted: ArrayLike) -> Metrics:
    """The usual metrics, and the micro-averaged F1 over all emotions except neutral."""
    felt = [label for label, name in enumerate(EMOTIONS) if name != "neutral"]
    micro = f1_score(labels, predicted, labels=felt, average="micro", zero_division=0)
    return classification_metrics(labels, predicted) | {"emotion_f1": float(micro)}


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = dataset_parser("cesta", __doc__, list(DATASETS))
    parser.add_argument("--quantum", action="store_true", help="encode utterances by mixture and measurement")
    args = parser.parse_args(argv)
    if dailydialog.FILES[0].find(args.data):
        args.dataset = "dailydialog"
    trainer = Trainer(args.device, args.seed)
    read, schedule, figure = DATASETS[args.dataset]
    data = encode_conversations(args, trainer.device, read)
    train, validation, test = data.parts

    def labels(rows: Tensor) -> Tensor:
        return data.targets(rows)["emotion"]

    def inputs(rows: Tensor) -> list[Tensor]:
        utterances, mask = data.pad(rows)
        tokens, _, token_mask = data.tokens.pad(utterances[mask])
        return [tokens, token_mask, data.voices[utterances], mask]

    def labelled(rows: Tensor) -> Batch:
        return [*inputs(rows), labels(rows)], None

    def score(rows: Tensor) -> Metrics:
        unlabelled = Split(rows, lambda batch: (inputs(batch), None))
        return emotion_metrics(labels(rows), trainer.predict(model, unlabelled, 8))

    model = CESTa(data.tokens.vectors.shape[1], len(EMOTIONS), args.quantum)
    history = trainer.fit(
        model,
        Split(train, labelled),
        chosen_schedule(args, schedule),
        loss=lambda loss, _: loss,
        validate=lambda: score(validation)[figure],
    )
    means = data.tokens.mean()
    seen, held_out, (features, truth) = (
        (means[torch.cat([data.turns[row] for row in rows])], labels(rows)) for rows in data.parts
    )
    linear = fit_linear(seen, held_out, lambda *both: emotion_metrics(*both)[figure])
    return publish(
        args,
        trainer,
        model=("CESTa with mixtures" if args.quantum else "CESTa", score(test)),
        baseline=("logistic regression", emotion_metrics(truth, linear.predict(features.numpy()))),
        majority=emotion_metrics(truth, seen[1].mode().values.expand_as(truth)),
        history=history,
    )


if __name__ == "__main__":
    launch(main)
